"""Stepping environments into rollouts, and bringing them back to where they stood."""
