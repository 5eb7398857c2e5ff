"""What a module computes: its forward read into single operations, and the formulas found among them."""
