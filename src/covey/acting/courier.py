"""Sends a worker only those of a policy's arrays that differ from the ones that it holds."""

from typing import Any, NamedTuple

import jax
import numpy as np

from covey.networks.policies import PolicyNetwork


class Parcel(NamedTuple):
    whole: PolicyNetwork | None  # the first time only
    changes: dict[int, np.ndarray]  # by the number of the leaf


def sharing(new: PolicyNetwork, old: PolicyNetwork) -> PolicyNetwork:
    """The new policy with the old one's very arrays where they are equal, for `Sender` to see."""
    return jax.tree.map(lambda a, b: b if np.array_equal(a, b) else a, new, old)


class Sender:
    """One for each worker, whose `Receiver` must open every parcel, in order."""

    def __init__(self) -> None:
        self._leaves: list[Any] | None = None

    def pack(self, network: PolicyNetwork) -> Parcel:
        held, self._leaves = self._leaves, jax.tree.leaves(network)
        if held is None:
            return Parcel(network, {})
        return Parcel(None, {i: new for i, new in enumerate(self._leaves) if new is not held[i]})


class Receiver:
    network: PolicyNetwork

    def open(self, parcel: Parcel) -> bool:
        """Bring `network` up to date, and say whether it changed."""
        if parcel.whole is not None:
            self.network = parcel.whole
            self._leaves, self._structure = jax.tree.flatten(parcel.whole)
        elif parcel.changes:
            self._leaves = [parcel.changes.get(i, old) for i, old in enumerate(self._leaves)]
            self.network = jax.tree.unflatten(self._structure, self._leaves)
        return parcel.whole is not None or bool(parcel.changes)
