"""What a run needs around its loop: devices and ranks, checkpoints, logs, scoring and others' weights."""
