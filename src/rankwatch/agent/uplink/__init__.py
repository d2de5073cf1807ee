"""Starts or finds the hub, and sends it reports."""
