"""Checkpoint metadata: what must be known to give stored arrays their structure again."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.acting.compiled import with_records
from covey.acting.opponents import Opponents, Player
from covey.acting.policy import Policy
from covey.algorithms import registry
from covey.algorithms.protocol import AnAlgorithm, Progress
from covey.envs.spaces import space_json
from covey.envs.spaces.translation import Spaces
from covey.experience import Rollout, blank
from covey.networks.mlp import MLP
from covey.networks.own import OwnNetwork, refuse_other, signature_of
from covey.networks.policies import PolicyNetwork
from covey.networks.team_policy import TeamPolicy
from covey.runs import migrations
from covey.system import imports, storage

SIGNATURES = ("signature", "actor_signature")


class Metadata(NamedTuple):
    """The header of every policy file and checkpoint, which makes each readable by itself."""

    algorithm: AnAlgorithm
    spaces: Spaces
    opponents: Opponents = {}
    signature: Sequence[float] | None = None  # of the user's own network, when it was stored
    actor_signature: Sequence[float] | None = None  # likewise, of what their algorithm acts by

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Metadata":
        """Without its opponents, whose weights `opponents_from` reads."""
        try:
            kind = registry.find(header["algorithm"])
            algorithm = kind(**migrations.hyperparameters(kind, header["hyperparameters"]))
            return cls(
                algorithm, space_json.load(header["spaces"]), {}, *map(header.get, SIGNATURES)
            )
        except (KeyError, TypeError, ValueError, AssertionError, RecursionError) as error:
            raise storage.DamagedError(f"A stored header is damaged: {error!r}.") from None

    def header(self, step: int, network: PolicyNetwork) -> dict[str, Any]:
        own, actor = _own(network), self.actor_signature
        signatures = zip(SIGNATURES, [own and own.recipe.signature, actor], strict=True)
        return {name: each for name, each in signatures if each} | {
            "step": step,
            "algorithm": registry.name_of(self.algorithm),
            "hyperparameters": self.algorithm.model_dump(),
            "spaces": space_json.dump(self.spaces),
            "opponents": {name: each and each.header for name, each in self.opponents.items()},
        }

    def templates(self) -> tuple[Any, PolicyNetwork]:
        """A state and a policy network of the right structure, to be filled."""
        state = self.algorithm.init(self.spaces.spec, np.random.default_rng(0))
        return state, self.policy_of(state)

    def arrays(self, stored: storage.Stored) -> storage.Arrays:
        """Those of a checkpoint with this header, as today's format has them."""
        return migrations.state(stored, self.algorithm, self.spaces.spec)

    def policy_of(self, state: Any) -> PolicyNetwork:
        """Refuses if the user's own network is not the one that was stored."""
        network = self.algorithm.policy(state, Progress(np.float32(0)))
        when = "when these weights were stored"
        if self.signature and (own := _own(network)):
            own.recipe.refuse_other(self.signature, when)
        if self.actor_signature and (now := _actor_signature(self.algorithm, network)):
            refuse_other(
                f"The actor of {type(self.algorithm).__name__}", now, self.actor_signature, when
            )
        return network

    def signed(self) -> "Metadata":
        """With its actor's signature as it is now, so that no header need compute that again."""
        if not imports.is_users(type(self.algorithm)):
            return self
        return self._replace(actor_signature=_actor_signature(self.algorithm, self.templates()[1]))

    def expecting(self, stored: "Metadata") -> "Metadata":
        """For filling in what was stored with that header."""
        return self._replace(signature=stored.signature, actor_signature=stored.actor_signature)

    def example(self, policy: PolicyNetwork) -> Rollout:
        """A round of zeros, with all that this policy would record."""
        spec, envs = self.spaces.spec, self.algorithm.envs
        rollout = blank(spec.seen, spec, self.algorithm.rollout_length, range(envs))
        return with_records(rollout._replace(memory=policy.torso.empty_memory(envs)), policy)

    def policy_arrays(self, network: PolicyNetwork) -> storage.Arrays:
        """The opponents' too, so that a run needs no other to be loaded or resumed."""
        others = {name: each and each.network for name, each in self.opponents.items()}
        return storage.named("policy", network) | storage.named("opponents", others)

    def write_policy(
        self, path: Path, network: PolicyNetwork, step: int, unmet: Sequence[str] = ()
    ) -> None:
        """`unmet` are the limits that a run's best policy is not known to keep."""
        header = self.header(step, network) | ({"unmet": list(unmet)} if unmet else {})
        storage.write(path, self.policy_arrays(network), header)


def policy_from(stored: storage.Stored) -> Policy:
    network, spaces = _network("policy", stored.header, stored.arrays)
    return Policy(network, spaces, stored.header["step"], opponents_from(stored))


def opponents_from(stored: storage.Stored) -> Opponents:
    return {
        name: header and Player(_network(f"opponents/{name}", header, stored.arrays)[0], header)
        for name, header in stored.header["opponents"].items()
    }


def player_from(stored: storage.Stored, agent: str) -> Player | None:
    """Whoever plays that agent in a stored policy, which may be one of its own opponents."""
    if agent in stored.header["opponents"]:
        return opponents_from(stored)[agent]
    kept = ("algorithm", "hyperparameters", "spaces", *SIGNATURES)
    header = {key: stored.header[key] for key in kept if key in stored.header}
    return Player(_network("policy", header, stored.arrays)[0], header)


def _own(network: PolicyNetwork) -> OwnNetwork | None:
    return getattr(network.torso, "own", None)


def _actor_signature(algorithm: AnAlgorithm, network: PolicyNetwork) -> list[float] | None:
    """Of the first network in the head of a user's algorithm, if that takes the features."""
    if not imports.is_users(type(algorithm)):
        return None
    head: Any = network.head
    torso: Any = network.torso
    if isinstance(network, TeamPolicy):
        head, inputs = jax.tree.map(itemgetter(0), head.groups[0].members), torso.layout.inputs(0)
    else:
        inputs = torso.size

    def is_network(node: Any) -> bool:
        return isinstance(node, MLP) or (callable(node) and imports.is_users(type(node)))

    with suppress(Exception):  # a head of their own may call it in any way
        return signature_of(next(filter(is_network, jax.tree.leaves(head, is_network))), inputs)
    return None


def _network(
    prefix: str, header: dict[str, Any], arrays: storage.Arrays
) -> tuple[PolicyNetwork, Spaces]:
    metadata = Metadata.from_header(header)
    return storage.filled(prefix, metadata.templates()[1], arrays), metadata.spaces
