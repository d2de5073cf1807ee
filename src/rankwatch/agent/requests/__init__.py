"""Carries out the hub's requests for stacks, stack samples and profiles."""
