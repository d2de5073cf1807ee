"""The per-layer profiler: runs `torch.profiler` in a rank for a few steps, and charges its events to modules."""
