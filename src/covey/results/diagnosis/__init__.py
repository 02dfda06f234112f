"""Why a run does not learn: what its records show, and experiments on its environment."""
