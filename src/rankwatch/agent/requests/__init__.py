"""Carries out the hub's requests: dump or sample stacks, profile, print on the console, and kill ranks."""
