"""Cheap tests of whether a job on one node has changed, so that reports can pause while it hasn't."""
