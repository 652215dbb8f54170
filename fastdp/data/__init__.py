"""Keeps the device fed."""
