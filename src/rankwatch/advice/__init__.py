"""Predicts what would make a job faster. `advisor.py` is the entry point, and each kind is a file in `kinds/`."""
