"""The job's state, and pure functions from it to findings. No I/O and no clock."""
