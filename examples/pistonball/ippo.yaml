algorithm: ippo
env: butterfly/pistonball-v6
env_arg: {render_mode: rgb_array}  # without it, the observations are never drawn anew
wrapper: small.py:Shrunken
frame_stack: 2
steps: 100_000
envs: 8
rollout_length: 32
batch_size: 32
epochs: 4
learning_rate: 1e-3
eval_every: 5000
eval_episodes: 5
entropy_bonus: 0
