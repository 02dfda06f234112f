"""Drawing in proportion to priorities (Schaul et al. 2016), a whole batch at a time."""

import numpy as np

_FANOUT = 16  # a wide tree has few levels, and each level costs a few NumPy calls
_TOP = 4096  # the most nodes that are searched as one flat list


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels = []  # from the leaves up; a node is the sum of its children
        while size > _TOP:
            size = -(-size // _FANOUT)
            self._levels.append(np.zeros(size * _FANOUT))
        self._levels.append(np.zeros(size))

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._levels[0][slots]

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Sums are made afresh from the children, so repeated slots and rounding leave no trace."""
        self._levels[0][slots] = priorities
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            slots = slots // _FANOUT
            level[slots] = below.reshape(-1, _FANOUT).take(slots, axis=0).sum(axis=1)

    def find(self, quantiles: np.ndarray) -> np.ndarray:
        """The slots at these points, in [0, 1], of the running sum. None has priority zero."""
        sums = np.concatenate([[0.0], self._levels[-1].cumsum()])
        mass = np.minimum(quantiles * sums[-1], np.nextafter(sums[-1], 0))
        node = sums.searchsorted(mass, side="right") - 1
        mass -= sums[node]
        each = np.arange(len(node))
        for level in reversed(self._levels[:-1]):
            sums = level.reshape(-1, _FANOUT).take(node, axis=0).cumsum(axis=1)
            mass = np.minimum(mass, np.nextafter(sums[:, -1], 0))
            child = (sums > mass[:, None]).argmax(axis=1)
            mass -= np.where(child, sums[each, child - 1], 0)
            node = node * _FANOUT + child
        return node
