"""What the hub knows about the job, built from the agents' reports. No I/O and no clock."""
