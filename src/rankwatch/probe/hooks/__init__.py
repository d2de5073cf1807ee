"""Wrappers around torch, one file for each thing that is hooked."""
