"""What crosses a boundary between processes or releases. What the probe imports needs only the standard library."""
