"""From a batch in host memory, or a worker's reply, to pinned memory or a device."""
