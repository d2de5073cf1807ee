"""Detectors of GPU faults, and of memory or file descriptors that run out."""
