"""The process on rank 0's node that takes reports, runs the detectors, serves HTTP and writes the run folder."""
