"""The training loop, what sets it up, and evaluation."""
