"""The exact values of PPO's delivered and latest policies on Blackjack, where a hand is noisy."""

import functools
from typing import Any

import covey

import measuring

CHANCES = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
Hand = tuple[int, bool]  # its sum with every ace as 1, and whether it has one


def drawn(hand: Hand, worth: Any) -> float:
    """The mean `worth` of the hand with one more card."""
    return sum(p * worth((hand[0] + card, hand[1] or card == 1)) for card, p in CHANCES.items())


def points(hand: Hand) -> int:
    return hand[0] + 10 if hand[1] and hand[0] <= 11 else hand[0]


@functools.cache
def showdown(player: int, dealer: Hand) -> float:
    """The dealer draws to 17."""
    if (theirs := points(dealer)) < 17:
        return drawn(dealer, functools.partial(showdown, player))
    return 1 if theirs > 21 or player > theirs else -int(player < theirs)


def value(policy: covey.Policy) -> float:
    def against(dealer: Hand) -> float:
        @functools.cache
        def worth(hand: Hand) -> float:
            if hand[0] > 21:
                return -1
            hits = policy.act((points(hand), dealer[0], int(points(hand) > hand[0])))
            return drawn(hand, worth) if hits else showdown(points(hand), dealer)

        return drawn((0, False), lambda hand: drawn(hand, worth))

    return drawn((0, False), against)


def blackjack() -> dict[str, Any]:
    runs = []
    for seed in range(10):
        with measuring.scratch_run() as out:
            one_core = {"workers": 0, "actors": 1, "learner_threads": 1, "quiet": True}
            covey.train("ppo", "Blackjack-v1", steps=50_000, seed=seed, out=out, **one_core)
            runs.append([round(value(covey.load(out, each)), 4) for each in ("best", "latest")])
    return {"largest_loss": max(latest - best for best, latest in runs), "best_and_latest": runs}


if __name__ == "__main__":
    measuring.run_chosen(__doc__, {"blackjack": blackjack})
