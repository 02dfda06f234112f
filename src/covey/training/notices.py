"""What the rounds of a run show that its user should know. Each thing is told once."""

import logging

import jax

from covey.acting.collector import Round
from covey.envs.probing.ranges import Ranges
from covey.experience import OnPolicy, Rollout
from covey.runs.train_state import Counters
from covey.spec import Status
from covey.training.setup import Setup

_STEPS_TO_SEE_RANGES = 1000
_LONG_WAIT = (
    "An agent waited for its turn throughout a rollout. An action is learned from only if the"
    " agent's next turn falls in the same one, so raise --rollout-length."
)

log = logging.getLogger("covey")


class Notices:
    def __init__(self, setup: Setup, first: Counters) -> None:
        self._config, self._spaces, self._told = setup.config, setup.metadata.spaces, set[str]()
        self._why_inexact = setup.worker_config.form.why_inexact(setup.config.restore)
        self._ranges, spaces = None, self._spaces
        has_image = any(field.image for field in spaces.spec.observation)
        if has_image and not (first.steps or spaces.view.screen_size):
            encoder = setup.metadata.templates()[1].encoder
            self._ranges = Ranges(spaces, is_standardized=bool(jax.tree.leaves(encoder)))

    def tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            log.warning("%s", notice)

    def watch(self, round_: Round, before: Counters, after: Counters) -> None:
        if before.exact and not after.exact:
            log.warning(self._why_inexact)
        if self._spaces.spec.agents and self._waits_throughout(round_.rollout):
            self.tell_once(_LONG_WAIT)
        for notice in sorted(round_.notices):
            self.tell_once(notice)
        if self._ranges is not None:
            rollout = jax.device_get(round_.rollout)
            self._ranges.include([part[~rollout.terminal] for part in rollout.observation])
            within = ~rollout.last[:-1] & ~rollout.last[1:]
            seen, then = (
                [part[rows][within] for part in rollout.observation]
                for rows in (slice(-1), slice(1, None))
            )
            self._ranges.compare(seen, then, int(within.sum()))
            if after.steps >= min(_STEPS_TO_SEE_RANGES, self._config.steps):
                for warning in self._ranges.warnings():
                    log.warning("%s", warning)
                self._ranges = None

    def _waits_throughout(self, rollout: Rollout) -> bool:
        status = rollout.observation["status"]
        latest = status[:, :, -1] if self._spaces.view.frames > 1 else status
        is_on_policy = isinstance(self._config.algorithm.data(), OnPolicy)
        return is_on_policy and bool((latest[1:] == Status.WAITING).all(0).any())
