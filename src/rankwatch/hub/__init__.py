"""The process on rank 0's node that takes reports, judges the job, serves HTTP and keeps the run folder."""
