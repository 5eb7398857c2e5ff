"""Several operators under one autograd node."""
