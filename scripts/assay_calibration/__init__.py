"""Trials of the gate on real runs, some with a fault planted in the running code."""
