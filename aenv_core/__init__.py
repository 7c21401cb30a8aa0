"""The core of aenv.

Public for plugins: `hookspecs`, `interfaces`, `model` and `host`. The rest may change.
"""
