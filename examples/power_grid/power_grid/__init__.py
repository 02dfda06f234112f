"""A user's own project: dispatch and topology control on simulated power grids."""

import warnings

with warnings.catch_warnings(action="ignore"):  # about a backend that this project does not use
    from power_grid.dispatch import Dispatch
    from power_grid.topology import Topology, relief

__all__ = ["Dispatch", "Topology", "relief"]
