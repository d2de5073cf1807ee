"""The records that processes exchange or save, and the parsers of those that come from torch and NCCL.

The modules that the probe imports need only the standard library.
"""
