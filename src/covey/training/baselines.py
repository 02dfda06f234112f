"""What any policy should beat: random play, the best constant action and the untrained network.

All play the same seeds. The number of episodes doubles for those whose outcome is still open, while
the steps last, and each time the worse half of the constant actions drops out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from covey import seeds
from covey.acting.controllers import RANDOM, Constant, Controller
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.episodes import EVALUATION_CAP, is_one_repeated
from covey.errors import UsageError
from covey.experience import Action, join_action
from covey.networks.policies import PolicyNetwork
from covey.runs.metadata import Metadata
from covey.runs.train_state import Counters
from covey.seeds import Purpose
from covey.spec import ActionSpec, JointAction
from covey.training import scores
from covey.training.criteria import Criteria, margin
from covey.training.scores import Played
from covey.training.verdict import BETTER, NO_BETTER, UNCLEAR, broken

SHARE = 0.05  # of a run's steps, at most, for its closing lines
_MOST_EPISODES, _MOST_OPTIONS, _ENOUGH = 1024, 16, 4
_SLIGHT, _STEPS_TO_TIE = 0.03, 2000
_LEVELS = (0.5, 0.0, 1.0, 0.25, 0.75)  # of a continuous action's range

Player = Controller | PolicyNetwork
# Plays the episodes with those numbers, each for at most so many steps. None if it cannot.
Play = Callable[[Player, range, int], Played | None]


@dataclass
class Entrant:
    kind: str  # "policy", "random", "untrained" or "constant"
    name: str
    player: Player
    played: Played = field(default_factory=dict)
    is_beaten: bool = False  # by other constant actions

    @property
    def count(self) -> int:
        return len(next(iter(self.played.values()), ()))

    @property
    def steps(self) -> int:
        return sum(each.length for episodes in self.played.values() for each in episodes)


def entrants(
    metadata: Metadata, policy: PolicyNetwork, seed: int, counters: Counters
) -> list[Entrant]:
    """A controller plays every agent, so in a game only some of them can enter."""
    spaces, rng = metadata.spaces, seeds.generator(seed, Purpose.NETWORKS)
    first = metadata.policy_of(metadata.algorithm.init(spaces.spec, rng))
    # Without statistics every input would be 0, and the network one more constant action.
    found = [Entrant("untrained", "the untrained network", replace(first, encoder=policy.encoder))]
    if not any(metadata.opponents.values()):
        found.insert(0, Entrant("random", "random play", Controller(RANDOM, "random play")))
    if metadata.opponents or any(counters.rivals.values()):
        return found
    for action in constants(spaces.spec.action, counters.usual_action):
        name = f"the constant action {shown(action, spaces)}"
        found.append(Entrant("constant", name, Controller(Constant(action), name)))
    return found


def constants(spec: ActionSpec, usual: Sequence[Any] | None = None) -> list[Action]:
    """The policy's usual action, and then each option or some levels, alike in all entries."""
    members = (
        [group.spec.action for group in spec.groups] if isinstance(spec, JointAction) else [spec]
    )
    most = max(max(each.choices.counts) if each.choices else 0 for each in members)
    levels = np.linspace(0, 1, min(most, _MOST_OPTIONS)).tolist()
    levels = [*_LEVELS * any(each.continuous for each in members), *levels]
    found, zeros = [_at_level(spec, level) for level in levels], spec.zeros()
    if usual:
        given = jax.tree.unflatten(jax.tree.structure(zeros), usual)
        found.insert(0, jax.tree.map(lambda like, x: np.array(x, like.dtype), zeros, given))
    return list({repr(jax.tree.map(np.ndarray.tolist, each)): each for each in found}.values())


def shown(action: Action, spaces: Spaces) -> str:
    """In the environment's own units."""
    own = spaces.to_env(jax.tree.map(lambda leaf: leaf[None], action))[0]

    def rounded(part: Any) -> Any:
        if isinstance(part, dict | tuple):
            pairs = part.items() if isinstance(part, dict) else enumerate(part)
            return "{" + ", ".join(f"{key}: {rounded(x)}" for key, x in pairs) + "}"
        numbers = [f"{x:.5g}" for x in np.ravel(part).tolist()]
        return f"[{', '.join(numbers)}]" if np.ndim(part) else numbers[0]

    return text if len(text := rounded(own)) <= 60 else text[:59] + "…"


def lead(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Of the first's mean, in halves of its 95% interval, on the episodes that both have played.

    Where those are few, the first's spread in all of its own stands in for the other's.
    """
    count = min(len(ours), len(theirs))
    differences = ours[:count] - theirs[:count]
    mean, half = float(differences.mean()), float(margin(differences))
    if abs(mean) <= 1e-9 * np.abs(ours).max():
        return 0.0
    if count < _ENOUGH:
        half = max(
            float(margin(ours)) * math.sqrt(2 * len(ours) / count), float(np.ptp(differences))
        )
    return mean / half if half else math.copysign(math.inf, mean)


class Contest:
    def __init__(self, play: Play, criteria: Criteria, rivals: scores.Rivals, tasks: int) -> None:
        """So many consecutive episodes cover the environment's `tasks`."""
        self._play, self._criteria, self._rivals, self._tasks = play, criteria, rivals, tasks
        self.left, self._is_by_learned, self._widest = 0, False, 0.0

    def compared(
        self, policy: Player, played: Played | None, others: Sequence[Entrant], steps: int
    ) -> list[dict[str, Any]]:
        """A row for each kind of baseline that was played within so many steps.

        The policy may have `played` the first episodes already.
        """
        own, self.left, count = (
            Entrant("policy", "", policy, dict(played or {})),
            steps,
            self._tasks,
        )
        playing = list(others)
        while playing and count <= _MOST_EPISODES and self._extend(own, count, own):
            playing = [each for each in playing if self._extend(each, count, own)]
            self._survey([own, *others])
            playing, count = self._open(own, playing), 2 * count
        rows = []
        for kind in ("random", "constant", "untrained"):
            if alike := [x for x in others if x.kind == kind and x.count]:
                rows.append(self._row(own, max(alike, key=lambda x: self._rank(own, x))))
        return rows

    def _extend(self, entrant: Entrant, count: int, own: Entrant) -> bool:
        """To so many episodes. One that does not end may not use up the others' steps."""
        if (more := count - entrant.count) <= 0:
            return True
        episodes = more * len(own.played or [None])
        known = entrant if entrant.count else own
        usual = known.steps / max(known.count * len(known.played), 1)
        most = min(self.left // episodes, max(EVALUATION_CAP, round(2 * usual)))
        if entrant.kind == "constant":
            most = min(most, round(max(self.left / 4 / episodes, 2 * usual)))
        is_cut_short = entrant.count or all(
            x.length == usual for xs in known.played.values() for x in xs
        )
        if most < (usual if is_cut_short and known.count else 1):
            return False
        if (new := self._play(entrant.player, range(entrant.count, count), most)) is None:
            return False
        every = [each for own_episodes in new.values() for each in own_episodes]
        self.left -= sum(each.length for each in every)
        if any(each.capped and most < EVALUATION_CAP for each in every):
            return False
        if any(len(each) < more for each in new.values()):
            return False
        try:
            scores.reported(self._criteria, self._rivals, new)
        except UsageError:  # its episodes never come to the measure
            return False
        entrant.played = {key: entrant.played.get(key, []) + each for key, each in new.items()}
        return True

    def _survey(self, everyone: Sequence[Entrant]) -> None:
        """An environment may leave all reward to the user's function."""
        played = [each for each in everyone if each.count]
        found = [scores.reported(self._criteria, self._rivals, each.played) for each in played]
        self._is_by_learned = not self._criteria.measure and not np.concatenate(found).any()
        self._widest = float(np.ptp([self._values(each)[0] for each in played]))

    def _values(self, entrant: Entrant) -> np.ndarray:
        played = scores.learned(entrant.played) if self._is_by_learned else entrant.played
        return self._criteria.sign * scores.reported(self._criteria, self._rivals, played)

    def _broken(self, entrant: Entrant) -> str:
        return broken(self._criteria.standing(next(iter(entrant.played.values()))))

    def _rank(self, own: Entrant, one: Entrant) -> tuple[bool, bool, float]:
        gap = (self._values(one) - self._values(own)[: one.count]).mean()
        return not self._broken(one), not one.is_beaten, gap

    def _lead(self, own: Entrant, other: Entrant) -> float:
        """Beside the spread of the episodes and of the players, a lead may be nothing at all."""
        ours, theirs = self._values(own), self._values(other)
        gap = (ours[: other.count] - theirs).mean()
        is_slight = 0 < gap < _SLIGHT * min(ours.std(), self._widest)
        return 0.0 if is_slight else lead(ours, theirs)

    def _open(self, own: Entrant, playing: Sequence[Entrant]) -> list[Entrant]:
        fixed = [each for each in playing if each.kind == "constant"]
        fixed.sort(key=lambda each: self._rank(own, each), reverse=True)
        for each in fixed[-(-len(fixed) // 2) :]:
            each.is_beaten = True

        def is_decided(each: Entrant) -> bool:
            if not (ahead := self._lead(own, each)):
                return each.count >= 4 * _ENOUGH and each.steps >= _STEPS_TO_TIE
            return each.count >= _ENOUGH and (abs(ahead) > 1.5 or bool(self._broken(each)))

        return [each for each in playing if not (each.is_beaten or is_decided(each))]

    def _row(self, own: Entrant, other: Entrant) -> dict[str, Any]:
        ahead, sign = self._lead(own, other), self._criteria.sign
        # A few episodes show only a clear outcome, or a tie where every seed gives the same.
        is_exact = all(map(is_one_repeated, own.played.values())) and not ahead
        is_few = other.count < _ENOUGH and not (is_exact or ahead < -1)
        verdict = BETTER if ahead > 1 else UNCLEAR if ahead > 0.2 or is_few else NO_BETTER
        excuse = "" if verdict == BETTER or self._broken(own) else self._broken(other)
        return {
            "kind": other.kind,
            "name": other.name,
            "mean": sign * float(self._values(other).mean()),
            "own": sign * float(self._values(own)[: other.count].mean()),
            "episodes": other.count,
            "broken": excuse,
            "verdict": None if excuse else verdict,
        }


def _at_level(spec: ActionSpec, level: float, *rows: int) -> Action:
    if isinstance(spec, JointAction):
        return tuple(_at_level(group.spec.action, level, len(group.names)) for group in spec.groups)
    choices = spec.choices and spec.choices.zeros(*rows) + np.int32(
        np.round(level * (np.array(spec.choices.counts) - 1))
    )
    continuous = spec.continuous and spec.continuous.zeros(*rows) + np.float32(2 * level - 1)
    return join_action(choices, continuous)
