"""Import of MMRotate's checkpoints."""
