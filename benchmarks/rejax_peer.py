"""Rejax's PPO, in its own environment: python rejax_peer.py ENV STEPS [TARGET [SEEDS]]"""

import json
import sys
import time

import jax
from rejax import PPO

name, steps, target = sys.argv[1], int(sys.argv[2]), float([*sys.argv, "inf"][3])
seeds = int(sys.argv[4]) if len(sys.argv) > 4 else 0
ROUND = 64 * 128
ppo = PPO.create(
    env=name,
    num_envs=64,
    num_steps=128,
    num_epochs=4,
    num_minibatches=8,
    learning_rate=2e-3,
    max_grad_norm=0.5,
    ent_coef=0.01,
    normalize_observations=True,
    agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    total_timesteps=steps,
)
state = ppo.init_state(jax.random.PRNGKey(0))
rounds = jax.jit(
    lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: ppo.train_iteration(s), state)
)
if seeds:  # mapped, in one compiled call
    state = jax.vmap(ppo.init_state)(jax.random.split(jax.random.PRNGKey(0), seeds))
    rounds = jax.jit(jax.vmap(rounds, (0, None)))
if target < float("inf"):
    score = jax.jit(lambda state: ppo.eval_callback(ppo, state, state.rng)[1].mean())
    while score(state := rounds(state, 2)) < target and state.global_step < steps:
        pass
    print(json.dumps({"steps": int(state.global_step), "return": float(score(state))}))
else:
    state = jax.block_until_ready(rounds(jax.block_until_ready(rounds(state, 1)), 1))
    began = time.monotonic()
    jax.block_until_ready(rounds(state, steps // ROUND))
    print(json.dumps({"rate": steps // ROUND * ROUND * (seeds or 1) / (time.monotonic() - began)}))
