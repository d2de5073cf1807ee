"""Wrappers around torch. Each module that defines `install(context, hook)` is a hook: see `probe/context.py`."""
