"""Parameter averaging: ranks step alone, and take the mean of their weights every few steps."""
