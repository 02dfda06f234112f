"""The fields of an observation: what each leaf is for, and how it is standardised."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from covey.envs.spaces import checks, masks
from covey.envs.spaces.images import Channels, image_of
from covey.envs.spaces.leaves import Leaf, Route, field_of, is_under, label, path
from covey.spec import GOALS, Field, Role


def fields_of(
    routes: Sequence[Route],
    leaves: Sequence[Leaf],
    channels: Channels,
    critic_only: Sequence[str],
    is_own_network: bool,
) -> tuple[Field, ...]:
    fields = tuple(
        replace(
            field_of(leaf),
            name=path(route),
            dtype=checks.carrier(leaf),
            image=image_of(leaf, channels, label(route)) if isinstance(leaf, Box) else None,
            role=_role(path(route), critic_only),
        )
        for route, leaf in zip(routes, leaves, strict=True)
    )
    return _with_statistics(fields, leaves, is_own_network)


def _role(name: str, critic_only: Sequence[str]) -> Role:
    if any(is_under(name, key) for key in critic_only):
        return "critic"
    return "goal" if name in GOALS else "input"


def _with_statistics(
    fields: tuple[Field, ...], leaves: Sequence[Leaf], is_own_network: bool
) -> tuple[Field, ...]:
    """Marked with how each is standardised.

    A network of the user's own may take a float between 0 and 1 for a padding mask, and may treat
    a table's rows alike. Covey's layers do neither, and do best with statistics for each element.
    """

    def may_be_flags(field: Field, leaf: Leaf) -> bool:
        if not isinstance(leaf, Box):
            return not field.choices
        is_meant = is_own_network or np.dtype(leaf.dtype).kind != "f"
        is_unit = bool((leaf.low == 0).all() and (leaf.high == 1).all())
        return (is_meant and is_unit) or field.name.split("/")[0] == masks.KEY

    def columns(field: Field, leaf: Leaf) -> int:
        if is_own_network and isinstance(leaf, Box) and field.size and field.shape:
            is_table = len(field.shape) > 1 or field.shape in lengths
            if is_table and (leaf.low == leaf.low[0]).all() and (leaf.high == leaf.high[0]).all():
                return field.size // field.shape[0]
        return field.size

    pairs = list(zip(fields, leaves, strict=True))
    lengths = {f.shape for f, leaf in pairs if may_be_flags(f, leaf) and f.dtype[0] != "f"}
    return tuple(
        replace(f, may_be_flags=may_be_flags(f, leaf), columns=columns(f, leaf))
        for f, leaf in pairs
    )
