"""Whether an episode's past predicts its next step better than the observation alone does.

Small networks learn the reward and the change of each entry. They are alike but for how much of the
past they are shown, and are compared on episodes that they have not seen.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from covey.envs.probing import signs
from covey.envs.probing.signs import FEW, Finding
from covey.envs.stepping.trajectories import Trajectory
from covey.experience import split_action
from covey.networks.mlp import MLP
from covey.networks.optimizer import Optimizer
from covey.results.diagnosis import commands
from covey.results.diagnosis.lab import Lab
from covey.spec import ActionSpec

# What each network is shown, beside all that the one before it is.
PRESENT, CLOCK, FRAMES, ACTIONS, EVERYTHING = range(5)
_STACK, _ACTIONS_BACK, _MOST_INPUTS = 4, 8, 64
_STEPS, _LEAST_STEPS, _LEAST_EPISODES = 12_000, 2000, 8  # the first for each of two players
_ROUNDS, _UPDATES, _BATCH, _SECONDS_TO_FIT = 8, 250, 128, 4


def hidden_state(lab: Lab) -> Iterator[Finding]:
    spec = lab.spaces.spec
    sizes = [sum(x.choices) or x.size for x in spec.observation if x.is_input]
    has_memory = lab.latest._network.torso.memory_size
    if has_memory or spec.entities or sum(sizes) * spec.frames > _MOST_INPUTS:
        return
    played = []
    for share, player in ((0.5, lab.random), (0.8, lab.sampling(lab.latest))):
        with lab.spending(share):
            own = lab.at_least(player, _STEPS)
            is_sparse = (
                own and np.mean(np.concatenate([x.reward for x in own]) == own[0].reward[0]) > 0.9
            )
            played += lab.at_least(player, 2 * _STEPS) if is_sparse else own
    played = [each for each in played if each.length > 1]
    if sum(each.length for each in played) < _LEAST_STEPS or len(played) < _LEAST_EPISODES:
        return
    if lab.budget.seconds_left < _SECONDS_TO_FIT:
        lab.budget.was_refused = True
        return
    names, errors, finals = _errors(lab, played)
    found, has_clock = [], signs.may_show_time(lab.spaces, played)
    for target, name in enumerate(names):
        whole, within = errors[..., target], (errors - finals)[..., target]
        # A payment at the last step needs no clock, as nothing can be done about when it comes.
        for base, others in (
            (whole[:FRAMES], whole[FRAMES:]),
            (within[:CLOCK], within[CLOCK:FRAMES]),
        ):
            before, after = (x[x.sum(1).argmin()] for x in (base, others))
            left, less, gains = before.sum(), after.sum(), before - after
            is_clear = gains.mean() > 4 * gains.std() / np.sqrt(len(gains))
            # Averaging a sensor's noise can halve the error of its next reading, and no more.
            is_large = (
                left > 0.15 and less < 0.4 * left if target else left - less > max(0.08, left / 4)
            )
            if is_clear and is_large and not (len(others) == 1 and (has_clock or target)):
                enough = int(np.argmax(left - others.sum(1) > 0.8 * (left - less)))
                found.append((left - less + (not target), name, left, less, enough + len(base)))
    if found:
        yield _finding(lab, *max(found)[1:])


def _finding(lab: Lab, name: str, left: float, less: float, shown: int) -> Finding:
    config, spec = lab.config, lab.spaces.spec
    past = {
        CLOCK: "the step's number",
        FRAMES: f"the {_STACK - 1} observations before",
        ACTIONS: "the latest actions",
    }
    evidence = (
        f"The observation and the action explain {max(1 - left, 0):.0%} of the {name}. With"
        f" {past.get(shown, 'the whole episode so far')}, {1 - less:.0%} is explained."
    )
    lacking = {
        CLOCK: "the time, or what follows it",
        ACTIONS: "the actions that are still under way, or their sum",
    }
    if shown in lacking:
        return Finding("hidden-state", evidence, f"Add {lacking[shown]}, to the observation.")
    cure = "Add what is missing to the observation, or let the policy remember:"
    finding = Finding("hidden-state", evidence, cure)
    if shown == FRAMES:
        return commands.trying(finding, config, spec, frame_stack=spec.frames + _STACK - 1)
    if "recurrent" not in dict(config.algorithm):
        return finding._replace(cure="Add what is missing to the observation.")
    return commands.trying(finding, config, spec, recurrent=True, steps=2 * config.steps)


def _errors(lab: Lab, played: Sequence[Trajectory]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The targets' names, and [networks, episodes, targets] of all steps and of the last ones.

    Over the episodes, they sum to the share of a target's variance that is left unexplained.
    """
    spec, columns = lab.spaces.spec, list(signs.columns(lab.spaces, played))
    numeric = [x for x in columns if not (x.field.choices or x.is_mask) and x.field.size <= FEW]
    names = ["reward", *(f"change in {x.entry(i)}" for x in numeric for i in range(x.field.size))]
    blocks, targets, known = [], [], []
    for number, each in enumerate(played):
        seen = np.hstack(
            [_encoded(x.episodes[number], x.field.choices, x.field.starts) for x in columns]
        )
        blocks.append(_shown(seen, _actions(spec.action, each), spec.frames))
        changes = [
            np.diff(rows := x.episodes[number].astype(float), axis=0, append=rows[-1:])
            for x in numeric
        ]
        targets.append(np.hstack([each.reward[:, None], *changes]))
        known.append(np.ones_like(targets[-1]))
        known[-1][-1, 1:] = 0
    levels = np.concatenate([np.full(x.shape[1], level) for level, x in enumerate(blocks[0])])
    x = _standard(np.vstack(list(map(np.hstack, blocks))))
    y, weight = _standard(np.vstack(targets)), np.vstack(known)
    owner = np.repeat(np.arange(len(played)), [each.length for each in played])
    seeds = np.array([each.seed for each in played])  # two players may share a seed's luck
    is_held = np.isin(seeds, np.random.default_rng(0).permutation(np.unique(seeds))[::4])[owner]
    masks = (levels <= np.arange(EVERYTHING + 1)[:, None]).astype(np.float32)
    squares = _fitted(x, y, weight.astype(np.float32), is_held, masks)
    starts = np.flatnonzero(np.diff(owner[is_held], prepend=-1))
    whole = np.maximum(
        (weight * (y - y[is_held].mean(0)) ** 2)[is_held].sum(0), 0.2 * is_held.sum()
    )
    ends = np.append(starts[1:], squares.shape[1]) - 1
    return names, np.add.reduceat(squares, starts, 1) / whole, squares[:, ends] / whole


def _shown(seen: np.ndarray, action: np.ndarray, frames: int) -> list[np.ndarray]:
    """What each network gets beyond the one before it, [T, ...]."""
    steps = np.arange(len(seen))

    def before(lag: int) -> np.ndarray:
        return seen[np.maximum(steps - lag, 0)] - seen[np.maximum(steps - lag + 1, 0)]

    def taken(lag: int) -> np.ndarray:
        return action[np.maximum(steps - lag, 0)] * (steps >= lag)[:, None]

    def trace(x: np.ndarray, decay: float) -> np.ndarray:
        return np.array(list(itertools.accumulate(x, lambda total, row: decay * total + row)))

    recent = range(1, min(_ACTIONS_BACK, _MOST_INPUTS // action.shape[1]) + 1)
    means = [
        trace(seen, decay) / trace(np.ones((len(seen), 1)), decay) - seen
        for decay in (0.8, 0.95, 1)
    ]
    extremes = [each.accumulate(seen) for each in (np.minimum, np.maximum)]
    return [
        np.hstack([seen, action, *map(before, range(1, frames))]),
        np.stack(
            [steps, *(wave(steps / scale) for scale in (2, 6, 18) for wave in (np.sin, np.cos))], 1
        ),
        np.hstack([before(lag) for lag in range(frames, frames + _STACK - 1)]),
        np.hstack([*map(taken, recent), *(trace(taken(1), decay) for decay in (0.9, 1))]),
        np.hstack([seen[:1].repeat(len(seen), 0), *means, *extremes]),
    ]


def _encoded(rows: np.ndarray, counts: Sequence[int], starts: Sequence[int]) -> np.ndarray:
    if not counts:
        return rows.astype(float)
    entries = zip(rows.T, counts, starts, strict=True)
    return np.hstack([x[:, None] - start == np.arange(n) for x, n, start in entries]).astype(float)


def _actions(spec: ActionSpec, played: Trajectory) -> np.ndarray:
    choices, continuous = split_action(spec, played.action)
    parts = []
    if spec.choices:
        parts.append(_encoded(choices, spec.choices.counts, [0] * spec.choices.size))
    if spec.continuous:
        parts.append(continuous.clip(-1, 1) if spec.continuous.bounded else continuous)
    return np.hstack(parts)


def _standard(x: np.ndarray) -> np.ndarray:
    spread = np.where(np.ptp(x, 0) > 0, x.std(0), 1)
    return ((x - x.mean(0)) / spread).clip(-10, 10).astype(np.float32)


def _fitted(x: Any, y: Any, weight: Any, is_held: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The least squared errors of the rows that are held out, [networks, rows, targets]."""
    rng = np.random.default_rng(0)
    network = MLP.create([x.shape[1], 64, 64, y.shape[1]], "silu", rng, output_gain=0.1)
    state = jax.tree.map(
        lambda leaf: np.stack([leaf] * len(masks)), (network, Optimizer().init(network))
    )
    data, held, least = jax.device_put((x, y, weight)), np.flatnonzero(is_held), None
    for rate in np.geomspace(5e-3, 5e-4, _ROUNDS):
        order = rng.choice(np.flatnonzero(~is_held), (_UPDATES, _BATCH))
        state, squares = _round(state, masks, data, order, held, rate)
        new = np.asarray(squares, float)
        least = new if least is None else np.where((new.sum(1) < least.sum(1))[:, None], new, least)
    assert least is not None
    return least


@jax.jit
def _round(state: Any, masks: Any, data: Any, order: Any, held: Any, rate: Any) -> Any:
    def squares(network: MLP, mask: jax.Array, rows: jax.Array) -> jax.Array:
        x, y, weight = (each[rows] for each in data)
        return weight * (network(x * mask[None]) - y) ** 2

    def trained(given: Any) -> Any:
        own, mask = given

        def step(own: Any, rows: jax.Array) -> Any:
            gradient = jax.grad(lambda network: squares(network, mask, rows).mean())(own[0])
            return Optimizer().apply_gradients(own[0], gradient, own[1], rate, 1.0), None

        own, _ = jax.lax.scan(step, own, order)
        return own, squares(own[0], mask, held)

    return jax.lax.map(trained, (state, masks))
