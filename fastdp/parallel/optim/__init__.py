"""Adopting optimizers, and keeping their state."""
