"""The process on each node that reads the slots, the host and the GPUs, and feeds the hub. It has no torch."""
