"""Weight sync: a worker is sent only those of a policy's arrays that have changed."""

from typing import Any, NamedTuple

import jax
import numpy as np

from covey.networks.policies import PolicyNetwork


class WeightUpdate(NamedTuple):
    whole: PolicyNetwork | None  # the first time only
    changes: dict[int, np.ndarray]  # by the number of the leaf


def sharing(new: PolicyNetwork, old: PolicyNetwork) -> PolicyNetwork:
    """The new policy with the old one's very arrays where they are equal, which are not sent."""
    return jax.tree.map(lambda a, b: b if np.array_equal(a, b) else a, new, old)


class WeightSender:
    """One for each worker, whose `WeightReceiver` must open every update, in order."""

    def __init__(self) -> None:
        self._leaves: list[Any] | None = None

    def pack(self, network: PolicyNetwork) -> WeightUpdate:
        held, self._leaves = self._leaves, jax.tree.leaves(network)
        if held is None:
            return WeightUpdate(network, {})
        return WeightUpdate(
            None, {i: new for i, new in enumerate(self._leaves) if new is not held[i]}
        )


class WeightReceiver:
    network: PolicyNetwork

    def open(self, update: WeightUpdate) -> bool:
        """Bring `network` up to date, and say whether it changed."""
        if update.whole is not None:
            self.network = update.whole
            self._leaves, self._structure = jax.tree.flatten(update.whole)
        elif update.changes:
            self._leaves = [update.changes.get(i, old) for i, old in enumerate(self._leaves)]
            self.network = jax.tree.unflatten(self._structure, self._leaves)
        return update.whole is not None or bool(update.changes)
