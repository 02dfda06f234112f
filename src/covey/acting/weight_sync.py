"""Weight sync: a worker is sent only those of a policy's arrays that have changed."""

from typing import Any, NamedTuple

import jax
import numpy as np

from covey.networks.policies import PolicyNetwork
from covey.processes.packing import Parcel

_KEPT = 64  # pairs of versions whose difference is remembered


class WeightUpdate(NamedTuple):
    whole: Any  # a policy or a matchup, if the worker has nothing of that structure
    changes: dict[int, np.ndarray]  # by the number of the leaf


def sharing(new: PolicyNetwork, old: PolicyNetwork) -> PolicyNetwork:
    """The new policy with the old one's very arrays where they are equal, which are not sent."""
    return jax.tree.map(lambda a, b: b if np.array_equal(a, b) else a, new, old)


class WeightSender:
    """One for all workers, so that those which lack the same arrays get the same parcel."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[Any, Any, Parcel | None]] = {}

    def parcel(self, held: Any, wanted: Any) -> Parcel | None:
        """What takes a worker's `WeightReceiver` from the one to the other."""
        key = id(held), id(wanted)  # which stay theirs, since both are kept
        if key not in self._known:
            versions = {id(new): None for _, new, _ in self._known.values()}
            if len(self._known) == _KEPT or (id(wanted) not in versions and len(versions) > 2):
                stale = next(iter(versions))
                self._known = {k: v for k, v in self._known.items() if k[1] != stale}
            self._known[key] = held, wanted, self._packed(held, wanted)
        return self._known[key][2]

    def _packed(self, held: Any, wanted: Any) -> Parcel | None:
        (old, before), (new, structure) = jax.tree.flatten(held), jax.tree.flatten(wanted)
        update = WeightUpdate(wanted, {})
        if before == structure:  # type: ignore[operator]
            update = WeightUpdate(
                None, {i: leaf for i, leaf in enumerate(new) if leaf is not old[i]}
            )
            if not update.changes:
                return None
        alike = (parcel for _, each, parcel in self._known.values() if parcel and each is wanted)
        return next(
            (p for p in alike if p.value.changes.keys() == update.changes.keys()), Parcel(update)
        )


class WeightReceiver:
    network: Any

    def open(self, update: WeightUpdate) -> None:
        if update.whole is not None:
            self.network = update.whole
            self._leaves, self._structure = jax.tree.flatten(update.whole)
        else:
            self._leaves = [update.changes.get(i, old) for i, old in enumerate(self._leaves)]
            self.network = jax.tree.unflatten(self._structure, self._leaves)
