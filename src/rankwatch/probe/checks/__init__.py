"""Measures a rank's weights, batches, losses and step counts, so that the hub can tell whether the ranks agree.

Losses are read in every backward pass. The rest is measured in "rounds": occasional steps that all ranks share.
"""
