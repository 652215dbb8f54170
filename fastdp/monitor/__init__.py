"""Environment, statistics, diagnosis and report."""
