"""Public: one Protocol per plugin role, and what frontends may call."""
