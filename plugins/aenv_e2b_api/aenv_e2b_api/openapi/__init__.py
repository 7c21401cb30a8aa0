"""The OpenAPI description of all that this frontend serves, made from its own types."""
