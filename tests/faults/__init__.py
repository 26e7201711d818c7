"""Real faults, in real processes, under real limits. Each test runs in a process of its own: see conftest.py."""
