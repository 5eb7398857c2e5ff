"""Benchmarks of operators and of whole training steps, beside their peers."""
