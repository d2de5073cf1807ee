"""Detectors of GPU and memory faults."""
