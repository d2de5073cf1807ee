"""Notes the state of training at the first step and at each checkpoint, on rank 0. `hooks/resume.py` calls it."""
