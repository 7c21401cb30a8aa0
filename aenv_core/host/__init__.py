"""Public: helpers for the Linux host that backends share."""
