"""Buffers stand between the actors and the learner, and decide what is learned from when."""
