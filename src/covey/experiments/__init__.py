"""`train` and `resume`: one run, or a sweep over several seeds."""
