"""Accept rules for a home's links in the host's other firewalls, such as Docker's or ufw's.

A packet must pass every table, so no rule in a table of ours can overrule another's drop.
"""
