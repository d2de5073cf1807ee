"""Detectors of ranks that disagree, and of bad losses and repeated data."""
