"""A long run of drawn datasets, arguments and faults, with every byte checked: `python -m tests.soak --help`."""
