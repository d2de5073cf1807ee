"""Readers of recordings, which feed the same detectors as a live job."""
