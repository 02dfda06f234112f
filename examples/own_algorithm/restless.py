"""PPO with a bonus for seeing something that it has not yet seen in this episode.

covey train restless.py:RestlessPPO minigrid:MiniGrid-DoorKey-8x8-v0 \
  --wrapper minigrid.wrappers:ImgObsWrapper --steps 3e5
"""

import jax
import jax.numpy as jnp
import numpy as np

import covey
from covey.parts import IntrinsicReward, Observation, Spec

SLOTS = 4093  # of a hash table, which should be several times an episode's length


class RestlessPPO(IntrinsicReward, covey.PPO):
    novelty: float = 0.0005  # so small that wandering never pays more than finishing

    def init_episode(self, spec: Spec) -> np.ndarray:
        return np.zeros(SLOTS, bool)

    def episodic_bonus(
        self, state: None, seen: jax.Array, observation: Observation
    ) -> tuple[jax.Array, jax.Array]:
        codes = jnp.concatenate([leaf.ravel().astype(jnp.uint32) for leaf in observation])
        factors = np.random.default_rng(0).integers(2**32, size=len(codes), dtype=np.uint32)
        slot = (codes * factors).sum() % SLOTS
        return self.novelty * ~seen[slot], seen.at[slot].set(True)
