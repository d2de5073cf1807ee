"""Functions from the job's state to findings. No I/O and no clock."""
