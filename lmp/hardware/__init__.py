"""Internal: detect this machine's hardware, and configure it for training."""
