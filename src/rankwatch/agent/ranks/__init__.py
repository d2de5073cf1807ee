"""Follows the ranks on this node, through their processes and their slots in shared memory."""
