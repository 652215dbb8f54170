"""Snapshots, and the files of weights that Caffe and others write."""
