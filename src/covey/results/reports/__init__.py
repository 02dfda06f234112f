"""Comparing runs: tables, statistics and charts."""
