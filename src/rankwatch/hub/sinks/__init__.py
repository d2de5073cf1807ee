"""Outputs that the hub sends findings and figures to. To add one, add a module that defines `create`: see sink.py."""
