"""Prints `--simulate` if `make one-iter` should simulate this vendor: `python ci/simulate_flag.py npu`.

It does only on a host that was never meant to have the card. A job whose card or driver has gone must fail.
"""

import os
import sys

from devloader.vendors.registry import backend_for

vendor = sys.argv[1].partition(":")[0].lower()
backend = backend_for(vendor)
meant_to_have_one = backend.hardware() or (backend.plugin and backend.installed())
if vendor != "cpu" and not meant_to_have_one and not os.environ.get("CI"):
    print(
        f"This host shows no sign of a card for {vendor}, so it is simulated. SIMULATE=no prevents that.",
        file=sys.stderr,
    )
    print("--simulate")
