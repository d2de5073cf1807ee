"""Detectors: functions that read the job's state and return findings. They do no I/O and read no clock."""
