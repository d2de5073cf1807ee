"""Detectors of hangs, lost ranks and lost nodes, and of gaps in what the monitor measures."""
