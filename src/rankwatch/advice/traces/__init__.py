"""Figures and advice from `torch.profiler` traces, for a job that rankwatch never watched."""
