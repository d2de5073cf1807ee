"""Follows the ranks on this node through their slots and processes."""
