"""Subclasses of torch's iterators, which keep the seeding, the order and the worker loop."""
