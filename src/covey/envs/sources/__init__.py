"""Where environments come from: each way to name one, and each library's interface."""
