"""The gate: one detached process for each home, which lets sandboxes out by domain name.

A slot diverts its guest's DNS, HTTP and TLS to the gate's *post* in that slot. The post looks an
allowed name up itself and dials from inside the slot, so the operator's rules apply to it too.
Only `keeper` runs in the server.
"""
