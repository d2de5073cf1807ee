"""Utilities that every process uses. They import only the standard library."""
