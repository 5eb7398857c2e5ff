"""Running a block: its fused steps, joined into segments that are one autograd node each."""
