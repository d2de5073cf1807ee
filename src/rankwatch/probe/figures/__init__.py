"""Reads the job's own figures in a rank: the loss, the gradient norm, logged values and Prometheus metrics."""
