"""What `fastdp bench` runs."""
