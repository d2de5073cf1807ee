"""Judges what a job left behind when nobody was watching it. The readers call these, and the hub doesn't."""
