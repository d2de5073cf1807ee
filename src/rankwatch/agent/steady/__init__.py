"""Cheap looks at a job on one node, which tell whether the hub needs a report. They give no verdicts."""
