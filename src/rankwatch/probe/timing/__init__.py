"""Splits each training step into phases, and counts its samples and tokens."""
