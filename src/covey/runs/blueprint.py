"""What must be known to give stored arrays their structure again."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey import storage
from covey.acting.compiled import with_records
from covey.acting.policy import Policy
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm, Progress
from covey.envs import space_json
from covey.envs.spaces import Spaces
from covey.networks.policies import PolicyNetwork
from covey.rollout import Rollout, blank


class Blueprint(NamedTuple):
    """The header of every policy file and checkpoint, which makes each readable by itself."""

    algorithm: Algorithm
    spaces: Spaces

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Blueprint":
        algorithm = registry.find(header["algorithm"])(**header["hyperparameters"])
        return cls(algorithm, space_json.load(header["spaces"]))

    def header(self, step: int) -> dict[str, Any]:
        return {
            "step": step,
            "algorithm": registry.name_of(self.algorithm),
            "hyperparameters": self.algorithm.model_dump(),
            "spaces": space_json.dump(self.spaces),
        }

    def templates(self) -> tuple[Any, PolicyNetwork]:
        """A state and a policy network of the right structure, to be filled."""
        state = self.algorithm.init(self.spaces.spec, np.random.default_rng(0))
        return state, self.algorithm.policy(state, Progress(np.float32(0)))

    def example(self, policy: PolicyNetwork) -> Rollout:
        """A round of zeros, with all that this policy would record."""
        spec, envs = self.spaces.spec, self.algorithm.envs
        rollout = blank(spec.seen, spec, self.algorithm.rollout_length, range(envs))
        return with_records(rollout._replace(memory=policy.torso.empty_memory(envs)), policy)

    def write_policy(self, path: Path, network: PolicyNetwork, step: int) -> None:
        storage.write(path, storage.named("policy", network), self.header(step))


def policy_from(stored: storage.Stored) -> Policy:
    blueprint = Blueprint.from_header(stored.header)
    network = storage.filled("policy", blueprint.templates()[1], stored.arrays)
    return Policy(network, blueprint.spaces, stored.header["step"])
