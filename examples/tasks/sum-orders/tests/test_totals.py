import json
import unittest
from pathlib import Path


class Totals(unittest.TestCase):
    def test_each_customer_has_the_right_total(self):
        totals = json.loads(Path("/app/totals.json").read_text())
        assert totals == {"ada": 2520, "brook": 1129, "chen, ltd": 900}, totals


if __name__ == "__main__":
    unittest.main()
