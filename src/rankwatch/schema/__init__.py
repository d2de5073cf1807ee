"""What crosses a boundary between processes or releases. Standard library only."""
