"""How far a run's entities and edges are padded, so that all its copies fit."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

from covey.envs.probing import trials
from covey.envs.probing.probe import refusing_faults, spaces_of, with_offered_mask
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces.entities import EntitySpaces
from covey.envs.spaces.sets import MOST_EDGES
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping.checked_env import checked_env
from covey.envs.stepping.forms import form_of
from covey.errors import UsageError

_EPISODES, _STEPS = 4, 25
_SPARE, _FEWEST_EDGES = 2, 4  # times the edges for each node that a trial shows; for each node


def sized(view: View, like: Spaces) -> View:
    own = like.view
    return view._replace(
        max_entities=own.max_entities,
        max_edges=own.max_edges,
        ordinary_options=own.ordinary_options,
    )


def with_ordinary_options(view: View, later: Iterable[EnvFactory]) -> View:
    """A Sequence's action shows those only where it is largest, which a later stage may be."""
    for factory in later if view.act_on and view.max_entities and not view.entities else ():
        with closing(factory()) as env, refusing_faults(factory.name):
            if found := spaces_of(env, factory.name, view).view.ordinary_options:
                return view._replace(ordinary_options=found)
    return view


def settled(factory: EnvFactory, view: View, may_step: bool) -> Spaces:
    """Those of the largest variant, with room for the others."""
    every, density = list[Any](), 0.0
    for scenario in factory.scenarios:
        with closing(scenario()) as env, refusing_faults(factory.name):
            every.append(own := spaces_of(env, factory.name, view))
            is_graph = any(each.links is not None for each in every[-1].spec.entities.sets)
            if is_graph and not view.max_edges and form_of(env).takes_entities:
                masked = with_offered_mask(env, own, view, False)
                checked = checked_env(env, masked, env.name, evaluates=True)
                density = max(density, _density(checked, may_step))
    largest = max(
        every, key=lambda own: (own.entity_count + (own.view.ordinary_options or 0), own.capacity)
    )
    if largest.unsized:
        raise UsageError(
            f"The space of the {largest.unsized[0]} does not say how many entities it can have."
            " Give the most that training will meet with --max-entities N."
        )
    view, most = largest.view, max(own.capacity for own in every)
    if len({own.spec.observation for own in every}) > 1:
        view = view._replace(max_entities=most)
    if density:
        edges = min(max(_SPARE * density, _FEWEST_EDGES), max(density, most)) * most
        view = view._replace(max_edges=min(round(edges), MOST_EDGES))
    return EntitySpaces(largest.observation, largest.action, view)


def _density(env: Any, may_step: bool) -> float:
    """The most edges for each node in some random play."""
    graphs, found = [each for each in env.spaces.spec.entities.sets if each.links is not None], 0.0
    for seed in range(trials.SEED, trials.SEED + _EPISODES):
        first, taken = trials.episode(env, _STEPS * may_step, seed=seed)
        for row in [first, *(given[0] for _, given in taken)]:
            each = (row[x.links + 1].sum() / max(row[x.present].sum(), 1) for x in graphs)
            found = max(found, 1, *each)
    return found
