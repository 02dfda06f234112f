"""Spaces as JSON, so that a policy can be loaded, or sent, without its environment."""

import math
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from covey.envs.spaces import keys
from covey.envs.spaces.entities import spaces_for
from covey.envs.spaces.team import TeamSpaces
from covey.envs.spaces.translation import Spaces, View
from covey.errors import UsageError
from covey.spec import Origins

_MAX_SIZE = 50_000_000


def dump(spaces: Spaces) -> dict[str, Any]:
    data = {"observation": _dump(spaces.observation), "action": _dump(spaces.action)}
    if isinstance(spaces, TeamSpaces):
        data["team"] = {"state": None if spaces.state is None else _dump(spaces.state)}
    return data | {"view": spaces.view._asdict()}


def load(data: dict[str, Any]) -> Spaces:
    view = View(**{"format": 2} | data["view"])  # those before 3 did not note it
    view = view._replace(opponents=tuple(view.opponents), frozen=tuple(view.frozen))
    view = view._replace(sides=tuple(map(tuple, view.sides)))
    view = view._replace(entities=tuple(view.entities), origins=origins_in(data))
    view = view._replace(critic_only=tuple(view.critic_only), signals=tuple(view.signals))
    observation, action = _load(data["observation"]), _load(data["action"])
    if "team" not in data:
        return spaces_for(observation, action, view)
    state = data["team"]["state"]
    if "sides" not in data["view"]:  # a team's images were flattened then
        view = view._replace(channels="none")
    return TeamSpaces(observation, action, state and _load(state), view)


def origins_in(data: dict[str, Any]) -> Origins:
    return tuple((name, tuple(each)) for name, each in data["view"].get("origins", ()))


def _dump(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        items = [[keys.dump(key), _dump(child)] for key, child in space.items()]
        return {"type": "Dict", "items": items}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "items": [_dump(child) for child in space]}
    if isinstance(space, Sequence):
        return {"type": "Sequence", "of": _dump(space.feature_space), "stack": space.stack}
    if isinstance(space, Graph):
        edges = None if space.edge_space is None else _dump(space.edge_space)
        return {"type": "Graph", "nodes": _dump(space.node_space), "edges": edges}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, Box):
        bounds = {
            "low": _bound(space.low, space.bounded_below, -np.inf),
            "high": _bound(space.high, space.bounded_above, np.inf),
        }
        return {"type": "Box", "dtype": str(space.dtype), "shape": space.shape, **bounds}
    assert isinstance(space, Discrete | MultiDiscrete)
    single = isinstance(space, Discrete)
    return {
        "type": "Discrete" if single else "MultiDiscrete",
        "dtype": str(space.dtype),
        "n": (space.n if isinstance(space, Discrete) else space.nvec).tolist(),
        "start": space.start.tolist(),
    }


def _bound(values: np.ndarray, finite: np.ndarray, infinity: float) -> Any:
    """One number if all are equal, as in an image. An integer Box hides infinities in `finite`."""
    bound = values + 0 if finite.all() else np.where(finite, values, infinity)
    return bound.flat[0].item() if len(np.unique(bound)) == 1 else bound.tolist()


def _load(data: dict[str, Any]) -> Space:
    shape = data["n"] if data["type"] == "MultiBinary" else data.get("shape", 1)
    size = math.prod(np.ravel(shape).tolist())
    if size > _MAX_SIZE:
        raise UsageError(f"A space of {size:,} values is over the limit of {_MAX_SIZE:,}.")
    match data["type"]:
        case "Dict":
            return Dict([(keys.load(key), _load(child)) for key, child in data["items"]])
        case "Tuple":
            return Tuple([_load(child) for child in data["items"]])
        case "Sequence":
            return Sequence(_load(data["of"]), stack=data["stack"])
        case "Graph":
            parts: Any = [each and _load(each) for each in (data["nodes"], data["edges"])]
            return Graph(*parts)
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "Discrete":
            return Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
    dtype = np.dtype(data["dtype"])
    low, high = (
        np.array(bound, dtype if dtype.kind == "f" else None) if isinstance(bound, list) else bound
        for bound in (data["low"], data["high"])
    )
    return Box(low, high, tuple(data["shape"]), dtype.type)
