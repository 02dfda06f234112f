import numpy as np
import pytest

import covey
from covey.acting.actor import Actor
from covey.acting.compiled import CompiledPolicy

import harness
import probes


def test_each_actor_and_each_round_draws_its_own_numbers():
    prepared, snapshot = harness.started(probes.Constant, env_arg={"continuous": True})
    policy = CompiledPolicy(snapshot.policies[0])

    def actions(actor, round_):
        return Actor(prepared.plan, actor, [None] * 2).collect(policy, (round_,)).rollout.action

    np.testing.assert_array_equal(actions(0, 0), actions(0, 0))
    drawn = np.array([actions(0, 0), actions(0, 1), actions(1, 0)])
    assert len(np.unique(drawn)) == drawn.size


def test_a_nan_is_traced_to_its_field_and_kept_out_of_the_checkpoint():
    with pytest.raises(
        covey.RunError, match=r"Troubled \(environment 0\) gave nan.*observation\[2\]"
    ):
        harness.train(probes.Troubled, "run", env_arg={"fault": "nan"})
    assert all(np.isfinite(array).all() for array in harness.stored("run").arrays.values())
