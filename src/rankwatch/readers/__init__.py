"""Reads step tables and Flight Recorder dumps, and feeds them to the detectors."""
