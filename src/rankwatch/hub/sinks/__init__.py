"""Outputs that the hub sends findings and figures to."""
