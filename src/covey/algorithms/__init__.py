"""The algorithms: hyperparameters and pure functions, with no loop, file, clock or process."""
