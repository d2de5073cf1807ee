"""The inputs of `rankwatch analyze`, one reader for each kind. `analysis.py` says how to add one."""
