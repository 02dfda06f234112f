"""Actors, and the workers that host them."""
