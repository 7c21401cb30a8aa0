"""Encrypts WebSockets between gateways and nodes, in a process that outlives their servers."""
