"""Finds, checks and opens plugins. stevedore finds them; pluggy calls them."""
