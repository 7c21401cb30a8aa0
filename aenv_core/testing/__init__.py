"""Public: conformance suites for backends. They need the `testing` extra."""
