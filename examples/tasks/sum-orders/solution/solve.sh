#!/bin/bash
set -eu
python3 - <<'PYTHON'
import collections, csv, json

totals = collections.Counter()
with open("orders.csv", newline="") as orders:
    for order in csv.DictReader(orders):
        if order["status"] != "cancelled":
            totals[order["customer"]] += int(order["quantity"]) * int(order["unit_cents"])
with open("totals.json", "w") as output:
    json.dump(totals, output)
PYTHON
