# Name the algorithm in the command: covey train sac --config 14_buses.yaml
env: power_grid:Dispatch
env_arg: {settings: grids/14_buses.toml}
steps: 16_000
eval_episodes: 7              # each day once
eval_every: 8_000
log_info: blackout
