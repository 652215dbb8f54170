"""Where the data layers get their batches."""
