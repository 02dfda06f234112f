"""A policy as a file that needs no Covey."""
