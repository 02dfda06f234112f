algorithm: ddpg
env: power_grid:Dispatch
env_arg: {settings: grids/118_buses.toml}
steps: 20_000
replay_capacity: 100_000
batch_size: 64
eval_episodes: 2
eval_every: 10_000
log_info: blackout
