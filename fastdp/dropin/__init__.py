"""fastdp in DistributedDataParallel's place, for scripts and libraries that name torch's class."""
