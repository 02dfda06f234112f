"""Simulators in other processes: programs, other Pythons, FMUs, and those that connect."""
