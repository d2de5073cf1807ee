"""The records that processes exchange or save. Those that the probe imports need only the standard library."""
