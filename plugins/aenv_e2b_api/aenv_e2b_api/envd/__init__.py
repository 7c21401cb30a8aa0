"""envd, the API that E2B serves inside each sandbox. Here it ends on the host."""
