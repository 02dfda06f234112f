"""The parts that algorithms are built from. Every leaf of every module is an array."""
