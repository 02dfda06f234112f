"""`import`: from the tables that a plant logs to a dataset."""
