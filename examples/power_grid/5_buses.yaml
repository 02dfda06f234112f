algorithm: dqn
env: power_grid:Topology
env_arg: {hours: 6}
eval_env_arg: {hours: null}   # whole weeks, of the training scenarios
reward: power_grid:relief
decay_steps: 2000
steps: 3000                   # turns; the grid takes many steps between them
envs: 2
rollout_length: 16
warmup_steps: 1000
updates_per_step: 2
target_every: 50
exploration_fraction: 1
gamma: 0.5
n_step: 1
eval_episodes: 2
eval_every: 2000
log_info: blackout
