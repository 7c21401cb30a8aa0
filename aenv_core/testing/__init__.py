"""Public: a conformance suite for each backend role. It needs pytest and pytest-asyncio."""
