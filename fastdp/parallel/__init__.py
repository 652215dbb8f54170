"""Data parallelism: `fuse`, what it does to a model and its optimizers, and `spawn`."""
