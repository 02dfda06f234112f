"""Trying an environment before a run, so that a faulty one is refused."""
