algorithm: ippo
env: pgx:connect_four
self_play: true
network: lines.py:LineNetwork
normalize_observations: false
entropy_bonus: 0.05
epochs: 3  # steps cost little here, and updates take most of the time
steps: 1.5e6
