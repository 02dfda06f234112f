"""Turns, sides, self-play, and what teams share with a single agent."""

import jax
import numpy as np
import pytest

import covey
from covey.algorithms import returns
from covey.envs.sources.factory import EnvFactory
from covey.results.judging.inspection import InspectSettings, inspect
from covey.spec import Status
from covey.training import elo

import harness
import teams

QUICK = {"learning_rate": 0.01, "hidden": [16], "actors": 1, "eval_episodes": 0}
REPLAYING = QUICK | {"batch_size": 32, "updates_per_step": 0.5, "replay_capacity": 3000}
LEARNING = {
    "ippo": QUICK | {"envs": 8, "rollout_length": 32, "batch_size": 64, "epochs": 4, "steps": 4000},
    "qmix": REPLAYING | {"steps": 2000, "learning_rate": 0.003, "exploration_fraction": 0.5},
    "maddpg": REPLAYING | {"steps": 2000, "warmup_steps": 500, "logit_penalty": 0.15},
}
LEARNING["mappo"] = LEARNING["ippo"]


def by_turns(length, value=0.0, **options):
    (rollout, *_), *_ = harness.collected(teams.Relay, "ippo", rollout_length=length, **options)
    status = rollout.observation["status"]
    each = rollout._replace(
        last=rollout.last[..., None] | (status != Status.ACTING),
        terminal=status == Status.TERMINATED,
    )
    values = np.full(status.shape, value, np.float32)
    each = each._replace(first=each.first[..., None])
    advantage, valid = returns.gae_by_turns(each, status == Status.WAITING, values, 0.5, 0.0)
    return [(advantage + value)[:, 0, i][valid[:, 0, i]].tolist() for i in range(3)]


def test_a_turn_gets_its_own_agents_rewards_until_its_next():
    a, b, c = by_turns(7, value=8)
    assert a == [1 + 2 / 2 + 3 / 4 + 8 / 8, 4 + 5 / 2 + 6 / 4 + 8 / 8, 7]
    assert b == [20 + 30 / 2 + 40 / 4 + 8 / 8, 50 + 60 / 2 + 70 / 4]
    assert c == [300 + 400 / 2 + 500 / 4 + 8 / 8, 600 + 700 / 2]


@pytest.mark.parametrize(("length", "options"), [(4, {}), (5, {"max_episode_steps": 4})])
def test_a_turn_is_not_learned_from_if_its_outcome_is_not_seen(length, options):
    assert by_turns(length, **options) == [[2.75], [45], []]


def test_replay_also_runs_a_transition_to_its_agents_next_turn():
    (rollout, *_), _, state = harness.collected(teams.Relay, "qmix", mixer="none")
    state.buffer.add(rollout)
    batch = state.buffer.transitions(np.array([0, 1, 5]), 1, 0.5)
    assert np.diag(batch.reward).tolist() == [2.75, 45, 950]
    assert batch.discount[:2].tolist() == [1 / 8, 1 / 8]
    assert np.diag(batch.next_observation["status"]).tolist() == [1, 1, Status.TERMINATED]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("mappo", {}), ("qmix", {"mixer": "none", "n_step": 1}), ("maddpg", {})],
)
def test_an_agent_that_sits_out_learns_from_what_it_earns_meanwhile(algorithm, options):
    run = harness.train(teams.SitsOut, "run", algorithm, **LEARNING[algorithm] | options)
    assert covey.evaluate(run, episodes=8).agents == {"fast": 2, "slow": 2}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ippo", "qmix", "maddpg"])
def test_a_team_remembers_a_cue_only_if_it_is_recurrent(algorithm):
    options = LEARNING[algorithm] | (
        {} if algorithm == "ippo" else {"sequence_length": 4, "batch_size": 64}
    )
    run = harness.train(teams.Recall, "run", algorithm, recurrent=True, memory_size=8, **options)
    assert covey.evaluate(run, episodes=20).mean == 1
    if algorithm == "ippo":
        assert (
            covey.evaluate(
                harness.train(teams.Recall, "plain", "ippo", **options), episodes=40
            ).mean
            < 0.7
        )


def test_an_agents_hidden_state_moves_only_at_its_own_turns():
    options = {"recurrent": True, "memory_size": 4, "normalize_observations": False}
    setup, state = harness.started(teams.Relay, "ippo", **options)
    policy, seen = covey.Policy(state.policies[0], setup.metadata.spaces), np.float32([3])
    policy.act({"a": seen})
    alone = policy.probabilities({"a": seen})["a"]
    policy.act({"b": seen})
    np.testing.assert_array_equal(policy.probabilities({"a": seen})["a"], alone)
    policy.act({"a": seen})
    assert not np.array_equal(policy.probabilities({"a": seen})["a"], alone)


@pytest.mark.slow
def test_a_team_learns_from_pictures_with_a_picture_as_its_state():
    run = harness.train(
        teams.Watched, "run", "mappo", **LEARNING["mappo"] | {"steps": 2000, "learning_rate": 0.002}
    )
    assert covey.evaluate(run).mean == 1
    model = harness.state(run).model
    assert (
        len(model.torso.groups[0].members.convolutions) == len(model.torso.critic.convolutions) == 1
    )


@pytest.mark.slow
def test_tuple_spaces_with_a_list_of_rewards_are_a_team():
    assert inspect(teams.InTuples, InspectSettings())["agents"] == ["agent_0", "agent_1"]
    assert covey.evaluate(lambda cues: cues, teams.InTuples).agents == {"agent_0": 1, "agent_1": 1}
    policy = harness.train(
        teams.InTuples, "run", "ippo", **LEARNING["ippo"] | {"steps": 1000}
    ).policy
    assert [policy.act(cues) for cues in [(0, 1), (1, 0)]] == [(0, 1), (1, 0)]
    with pytest.raises(covey.UsageError, match="train with mappo"):
        harness.train(teams.InTuples, "single")


@pytest.mark.parametrize(
    "name", ["classic/tictactoe-v3", "classic/tictactoe_v3", "mpe/simple_push-v3"]
)
def test_pettingzoos_ids_name_environments(name):
    pytest.importorskip("mpe2")
    assert len(EnvFactory(name)().unwrapped.agents) == 2
    with pytest.raises(covey.UsageError, match="Did you mean"):
        EnvFactory(name[:-1] + "9")()


def test_opposing_sides_share_no_weights_and_a_side_does(caplog):
    def owners(env, **options):
        return harness.started(env, "ippo", **options)[1].algorithm.model.actor[0].owners

    assert owners(teams.Pennies) == (0, 1)
    assert "matcher against hider, since their rewards sum to zero" in caplog.text
    assert owners(teams.Pennies, self_play=True) == owners(teams.TwoSteps) == (0, 0)
    assert owners(teams.Crowd, team={"odd": "agent_1"}) == (0, 1, 0)


@pytest.mark.slow
def test_a_guess_of_rivalry_is_announced_and_team_overrules_it(caplog):
    last = harness.train(teams.Alternating, "said", "ippo", team={"all": "a,b"}).metrics[-1]
    assert ("eval/a/return_against_random" in last, caplog.text) == (False, "")
    assert (
        "eval/a/return_against_random"
        in harness.train(teams.Alternating, "run", "ippo").metrics[-1]
    )
    assert "--team all=a,b" in caplog.text


def test_ratings_are_the_odds_on_elos_scale():
    many = 10**6
    found = elo.ratings([(1, elo.RANDOM, 10 / 11, many), (2, 1, 10 / 11, many), (3, 2, 0.5, many)])
    assert found == pytest.approx({elo.RANDOM: 0, 1: 400, 2: 800, 3: 800}, abs=0.5)
    assert elo.share_won([2, 2, 0, -2]) == 0.625


@pytest.mark.slow
def test_self_play_solves_nim_and_rates_its_policies():
    options = LEARNING["ippo"] | {
        "steps": 8000,
        "eval_episodes": 10,
        "eval_every": 2000,
        "pool_size": 4,
    }
    run = harness.train(teams.Nim, "run", "ippo", self_play=True, **options)
    winning = {7: 0, 5: 1, 4: 0, 2: 1}
    for stones, take in winning.items():
        seat = "a" if stones != 5 else "b"
        assert run.policy.act({seat: {"observation": stones, "action_mask": [1, 1]}}) == {
            seat: take
        }
    assert run.eval_return == run.metrics[-1]["eval/score"] > 150
    pool = harness.stored(run).header["ledger"]["pool"]
    assert (len(pool), pool[0], pool[-1]) == (4, 0, run.steps)
    result = covey.evaluate(run, episodes=30)
    assert (result.mean, result.score > 0.6) == (0, True)


def test_a_game_is_not_taken_for_a_team_because_its_first_steps_pay_alike():
    class Duel(teams.Pennies):
        def is_over(self):
            return self.t == 300

        def rewards(self, actions):
            return super().rewards(actions) if self.is_over() else dict.fromkeys(actions, -0.001)

    assert harness.started(Duel, "ippo")[0].config.team == {}  # so training's rewards will tell
    assert len(harness.started(Duel, "ippo", self_play=True)[0].config.team) == 2


def test_a_mixer_leaves_out_the_steps_whose_turns_are_unfinished():
    (rollout, *_), setup, state = harness.collected(
        teams.Relay, "qmix", team={}, mixer="vdn", rollout_length=4
    )
    state.buffer.add(rollout)
    qmix, own = setup.config.algorithm, state.algorithm
    rows = qmix.prepare(own, state.buffer.transitions(np.arange(4), 1, 0.5), None)
    _, metrics = jax.jit(qmix.loss)(own.model.online, own, rows)
    assert (metrics["td_error"] > 0).tolist() == [True, True, False, False]


def test_in_self_play_an_earlier_policy_takes_each_seat_in_turn():
    options = {"self_play": True, "rollout_length": 16}
    (rollout, *_), *_ = harness.collected(teams.Pennies, "ippo", **options)
    seats = rollout.observation["past"][rollout.first].tolist()
    assert sorted(seats[:4]) == [[False, False], [False, False], [False, True], [True, False]]


@pytest.mark.slow
def test_an_opponent_can_sample_its_actions():
    run = harness.train(teams.Pennies, "run", "ippo", steps=1, eval_episodes=0)
    reply = harness.train(
        teams.Pennies, "reply", "ippo", opponent={"hider": run}, stochastic_opponents=True
    )
    assert {reply.policy.act({"hider": 0})["hider"] for _ in range(60)} == {0, 1}
    assert abs(covey.evaluate(run, opponent={"hider": run}, episodes=20).agents["hider"]) == 1
