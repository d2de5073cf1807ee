"""Readers of GPUs, the network, processes, memory and stacks."""
