"""Tests an allocation before a job: `torchrun … -m rankwatch.check`."""
