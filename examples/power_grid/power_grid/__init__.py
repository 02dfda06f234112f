"""A user's own project: economic dispatch on a simulated power grid."""

from power_grid.dispatch import Dispatch

__all__ = ["Dispatch"]
