algorithm: impala
env: ALE/Pong-v5
env_arg: {repeat_action_probability: 0}  # as in the published scores
screen_size: 42
steps: 4e6
envs: 16
rollout_length: 20
batch_size: 160
eval_every: 200_000
eval_episodes: 4
