"""Decides when the hub asks agents to profile or abort the job."""
