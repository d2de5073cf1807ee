"""Puts the job's figures and findings into the W&B or MLflow run that the script has opened.

This happens in the rank that has the run, because only that process has its connection and its credentials.
"""
