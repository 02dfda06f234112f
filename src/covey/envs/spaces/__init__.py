"""What an environment's spaces mean, and the translation of its values to arrays."""
