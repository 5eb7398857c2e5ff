"""Kernels that work on a whole list of tensors in one launch."""
