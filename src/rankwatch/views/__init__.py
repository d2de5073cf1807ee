"""Renders a job for the console, the metrics, the status object, the page and the reports."""
