"""The code that runs inside each rank. It must never harm the job.

It times the training loop, and writes the results to the rank's slot: a file in shared memory that the agent reads.
"""
