"""Which agents compete, judged by their rewards: one's gain tends to be the other's loss."""

import numpy as np

from covey.rollout import Rollout
from covey.spec import Team

THRESHOLD = -0.1  # of the correlation of two agents' rewards


def including(products: np.ndarray | None, rollout: Rollout) -> np.ndarray:
    """Sums of products of rewards, [agents, agents], each about its rollout's mean.

    About the run's mean, any two agents that both improve would seem to be allies.
    """
    rewards = rollout.reward[rollout.valid].astype(np.float64)
    centred = rewards - rewards.sum(0) / max(len(rewards), 1)
    return centred.T @ centred + (0 if products is None else products)


def rivals(products: np.ndarray | None, team: Team) -> dict[str, list[str]]:
    """For each agent that learns, those of the others that learn which compete with it."""
    learners = {i: name for i, name in enumerate(team.names) if name not in team.fixed}
    if products is None:
        return {name: [] for name in learners.values()}
    spread = np.sqrt(np.diag(products))
    opposed = products < THRESHOLD * np.outer(spread, spread)
    return {name: [learners[j] for j in learners if opposed[i, j]] for i, name in learners.items()}
