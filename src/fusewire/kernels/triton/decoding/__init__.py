"""The kernels of one step of generation."""
