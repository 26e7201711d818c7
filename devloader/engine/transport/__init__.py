"""What both ends of a worker's connection agree on, and the main process's end of it."""
