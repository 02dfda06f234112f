"""SAC with one loss changed: its critics learn by a Huber loss.

covey train huber_sac.py:HuberSAC Pendulum-v1 --steps 2e4 --delta 0.5
"""

import jax
import optax

import covey
from covey.parts import Batch


class HuberSAC(covey.SAC):
    delta: float = 1.0  # a new field is a new flag

    def critic_loss(self, q: jax.Array, target: jax.Array, batch: Batch) -> jax.Array:
        each = optax.huber_loss(q - target[None], delta=self.delta)  # [critics, N]
        return (batch.weight * each.sum(0)).mean()
