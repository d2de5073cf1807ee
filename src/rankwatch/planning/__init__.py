"""The recompute planner, and the benchmark of a step."""
