"""devloader against torch and its peers. `python -m benchmarks --help`; docs/benchmarks.md has the method."""
