"""Measures a rank's weights, batches, losses and step counts, so that the hub can tell whether the ranks agree.

It also finds faults that one rank can see by itself, such as a learning rate that stays at zero: see `symptoms.py`.
Losses are read in every backward pass. The rest is measured in "rounds": occasional steps that all ranks share.
"""
