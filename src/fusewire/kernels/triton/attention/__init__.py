"""Causal attention over sequences of different lengths, on Triton."""
