"""The training loop, driven by Caffe's solver files."""
