"""Whole runs of several agents: on workers, resumed, and against opponents."""

import json
import shutil

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey.cli.main import main

import harness
import teams
from harness import records, resume, train, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("maddpg", "teams:Shifts", {"frame_stack": 2, "prioritized": True, "n_step": 2}),
        ("mappo", "mpe2.simple_speaker_listener_v4", {"opponent": {"speaker_0": "random"}}),
        ("ippo", "teams:Nim", {"self_play": True, "recurrent": True, "pool_size": 3}),
        (
            "qmix",
            "teams:Nim",
            {"self_play": True, "mixer": "none", "recurrent": True, "sequence_length": 4},
        ),
    ],
)
def test_workers_and_a_resume_change_nothing(algorithm, env, options):
    options = options | {"steps": 600, "eval_every": 200, "log_every": 1}
    inline = train(env, "inline", algorithm, **options)
    stop = {"callback": lambda record, run: record["step"] < 300, "workers": 2}
    assert train(env, "run", algorithm, **options | stop).steps < 600
    run = resume("run")
    assert weights(run) == weights(inline)
    assert records(run) == records(inline)


def test_rivals_are_scored_against_random_play_and_an_opponent_travels_with_the_run(capsys):
    options = {"learning_rate": 0.01, "eval_episodes": 40, "steps": 1000}
    both = train(teams.Pennies, "both", "mappo", **options)
    last = both.metrics[-1]
    against = [last[f"eval/{name}/return_against_random"] for name in ("matcher", "hider")]
    assert (last["eval/return"], abs(last["eval/hider/return"])) == (0, 1)
    assert max(map(abs, against)) < 0.5
    assert both.eval_return == last["eval/score"] == pytest.approx(np.mean(against))

    side = both.policy.act({"hider": 0})["hider"]
    train(teams.Pennies, "reply", "mappo", opponent={"hider": both}, **options)
    shutil.rmtree("both")
    reply = resume("reply", steps=1200)
    assert reply.policy.act({"matcher": 0, "hider": 0}) == {"matcher": side, "hider": side}
    assert reply.metrics[-1]["eval/score"] == 1

    assert main(["eval", "reply", "--opponent", "hider=random", "--episodes", "60"]) == 0
    assert "return of matcher" in capsys.readouterr().out
    result = covey.evaluate(reply, opponent={"hider": "random"}, episodes=60)
    assert result.agents["matcher"] == -result.agents["hider"] == pytest.approx(0, abs=0.4)
    out, _ = harness.start("eval", "reply", "--json").communicate()
    assert json.loads(out)["agents"] == {"hider": -1, "matcher": 1}


class Gate(teams.Game):
    """The keeper leaves after the first step, and is paid with the runner after the third."""

    spaces = dict.fromkeys(["keeper", "runner"], (Box(0, 3, (1,)), Discrete(2)))

    def observations(self):
        return {agent: np.float32([self.t]) for agent in self.agents}

    def step(self, actions):
        self.t, self.is_open = self.t + 1, actions["keeper"] if self.t == 0 else self.is_open
        ends = {agent: self.t == 3 or agent == "keeper" for agent in self.agents}
        seen, self.agents = self.observations(), [a for a in self.agents if not ends[a]]
        paid = dict.fromkeys(self.spaces, float(self.is_open and self.t == 3))
        return seen, paid, ends, dict.fromkeys(ends, False), {}


@pytest.mark.slow
def test_a_reward_paid_after_leaving_is_learned_from():
    run = harness.train(Gate, "run", "ippo", steps=1500, learning_rate=0.02, share_weights=False)
    assert run.policy.probabilities({"keeper": np.float32([0])})["keeper"][1] > 0.9


def test_agents_that_take_turns_and_are_never_paid_are_not_taken_for_rivals():
    class Unpaid(teams.Relay):
        def step(self, action):
            super().step(action)
            self.rewards = dict.fromkeys("abc", 0)

    assert harness.started(Unpaid, "ippo")[0].config.team == {}
