"""Finds the ranks of a job that rankwatch does not watch, and observes them from outside."""
