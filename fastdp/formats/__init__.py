"""Caffe's schema, and its text and binary files. Nothing here uses torch."""
