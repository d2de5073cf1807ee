"""Reads console logs and kernel logs. `reader.py` is the way in."""
