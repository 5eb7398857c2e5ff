"""Kernels that pass along rows: norms, activations, rotations and the softmax."""
