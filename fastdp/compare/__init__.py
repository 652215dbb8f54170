"""`fastdp compare`: an unchanged script, timed under DDP and under fastdp."""
