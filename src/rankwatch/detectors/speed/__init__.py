"""Detectors of slow ranks and slow jobs."""
