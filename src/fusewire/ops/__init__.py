"""One folder per operator: signature, reference, kernels and cases."""
