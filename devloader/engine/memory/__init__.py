"""Shared memory: mappings, the blocks that carry batches, and the pool that owns them."""
