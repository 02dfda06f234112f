"""A user's own project: economic dispatch on a simulated power grid."""

import warnings

with warnings.catch_warnings(action="ignore"):  # about a backend that this project does not use
    from power_grid.dispatch import Dispatch

__all__ = ["Dispatch"]
