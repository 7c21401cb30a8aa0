"""Public: frozen records, states and errors. No I/O."""
