algorithm: ippo
env: classic/connect_four-v3
self_play: true
network: lines.py:LineNetwork
normalize_observations: false  # the network counts pieces
entropy_bonus: 0.05            # the default for self-play suits shorter games
steps: 1.5e6
