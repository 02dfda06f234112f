"""Measure AgileRL's MADDPG once, and print one JSON object.

`compare.py` runs this in AgileRL's own environment, with the job as a JSON argument. The loop is
that of its `train_multi_agent_off_policy`, without the evolution, scoring and logging.
"""

import importlib
import json
import sys
import time

import torch
from agilerl.algorithms import MADDPG
from agilerl.components.data import MultiAgentTransition, transition_to_tensordict
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.utils.utils import make_multi_agent_vect_envs

# Its networks have at least three hidden layers. These have fewer weights than 64×64.
NETWORK = {
    "encoder_config": {"hidden_size": [32], "layer_norm": False},
    "latent_dim": 32,
    "head_config": {"hidden_size": [64], "layer_norm": False},
}

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    make, count = importlib.import_module(job["env"]).parallel_env, job["envs"]
    one, envs = make(), make_multi_agent_vect_envs(make, count)
    names = one.possible_agents
    agent = MADDPG(
        [one.observation_space(name) for name in names],
        [one.action_space(name) for name in names],
        names,
        vect_noise_dim=count,
        net_config=NETWORK,
        batch_size=job["batch_size"],
    )
    agent.set_training_mode(True)
    memory, (observation, info) = ReplayBuffer(100_000), envs.reset()
    began = 0.0
    for step in range(0, job["warm_steps"] + job["timed_steps"], count):
        if not began and step >= job["warm_steps"]:
            began, first = time.monotonic(), step
        action, raw = agent.get_action(obs=observation, infos=info)
        after, reward, terminated, _, info = envs.step(action)
        row = transition_to_tensordict(
            MultiAgentTransition(
                obs=observation, action=raw, reward=reward, next_obs=after, done=terminated
            )
        )
        row.batch_size = torch.Size([count])
        memory.add(row)
        if step % job["update_every"] < count and len(memory) >= job["batch_size"]:
            agent.learn(memory.sample(job["batch_size"]))
        observation = after
    rate = (step + count - first) / (time.monotonic() - began)
    envs.close()
    print(json.dumps({"steps_per_second": rate}))
