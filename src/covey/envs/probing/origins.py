"""Observations that vary so little, beside their size, that 32 bits would lose the differences.

Such a one is counted from an origin, which is taken off in 64 bits before JAX sees it.
"""

import numpy as np

from covey.envs.probing import trials
from covey.envs.stepping.checked_env import CheckedEnv
from covey.spec import GOALS, Field, Origins, Spec, Status

_EPISODES, _STEPS, _SECONDS = 3, 30, 0.1
_FAR = 2**12  # times its range, so that half of float32's digits would be spent on the offset


def found(env: CheckedEnv) -> Origins:
    """By some random play."""
    spec = env.spaces.spec
    wide = [i for i, f in enumerate(spec.observation) if _is_wide(f)]
    if not wide:
        return ()
    rows = []
    for seed in range(trials.SEED, trials.SEED + _EPISODES):
        first, taken = trials.episode(env, _STEPS, _SECONDS, seed)
        rows += [first, *(arrays for _, (arrays, *_, ended) in taken if not ended)]
    values = {spec.names[i]: _alike(spec, i, rows) for i in wide}
    for name in [name for name in values if name in GOALS]:  # they are compared with each other
        values[name] = np.concatenate([values[goal] for goal in GOALS if goal in values])
    origins = {name: _origin(seen) for name, seen in values.items() if len(seen)}
    return tuple((name, tuple(each.tolist())) for name, each in origins.items() if each.any())


def _is_wide(field: Field) -> bool:
    return field.dtype in ("float64", "int64", "int32") and not (field.choices or field.image)


def _alike(spec: Spec, index: int, rows: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """A field's values, with one column for all the elements that share their statistics."""
    field, size = spec.observation[index], spec.observation[index].size
    if field.role == "entity":
        flags = spec.flags_of(index)
        seen = np.concatenate([row[index][row[flags]] for row in rows] if flags else [[]])
        return seen.reshape(-1, field.columns or 1).astype(np.float64)
    seen = np.array([row[index] for row in rows], np.float64)
    if spec.team and (name := field.name.partition("/")[0]).startswith("group"):
        agents = spec.team.groups[int(name.removeprefix("group"))].names
        (place,), columns = spec.places("status"), list(map(spec.agents.index, agents))
        status = np.array([row[place][columns] for row in rows])
        seen, size = seen[status == Status.ACTING], size // len(agents)
    return seen.reshape(-1, field.columns or size) if size else seen[:0]


def _origin(seen: np.ndarray) -> np.ndarray:
    """One that never varied gets an origin if float32 could not even count its units."""
    spread, size = np.ptp(seen, axis=0), np.abs(seen[0])
    return np.where(np.where(spread > 0, size > _FAR * spread, size > 2**24), seen[0], 0)
