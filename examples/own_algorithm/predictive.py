"""PPO whose features must also tell the reward between two observations.

covey train predictive.py:PredictivePPO CartPole-v1 --recurrent --steps 1e5
"""

from typing import Any

import jax
import numpy as np

import covey
from covey.parts import MLP, Batch, Metrics, Spec


class PredictivePPO(covey.PPO):
    prediction_weight: float = 1.0

    def make_auxiliary(self, spec: Spec, torso: Any, rng: np.random.Generator) -> MLP:
        return MLP.create([2 * torso.size, 64, 1], "relu", rng)

    def auxiliary_loss(self, model: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
        both = jax.numpy.concatenate([batch.now.actor, batch.later.actor], axis=-1)
        error = batch.mean((model.auxiliary(both)[:, 0] - batch.reward) ** 2)
        return self.prediction_weight * error, {"prediction_error": error}
