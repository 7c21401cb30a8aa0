"""The lifecycle of sandboxes: admission, start, warm pool, expiry and recovery."""
