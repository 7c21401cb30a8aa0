"""Jupyter's Python kernel, with the variables, formats and charts that E2B's SDKs expect."""
