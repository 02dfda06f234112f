import numpy as np
import pytest

import covey
from covey.acting.actor import Actor
from covey.acting.compiled import CompiledPolicy

import harness
import probes


def test_each_actor_and_each_round_draws_its_own_numbers():
    setup, train_state = harness.started(probes.Constant, env_arg={"continuous": True})
    policy = CompiledPolicy(train_state.policies[0], setup.metadata.spaces.spec)

    def actions(actor, round_):
        return (
            Actor(setup.worker_config, actor, [None] * 2).collect(policy, (round_,)).rollout.action
        )

    np.testing.assert_array_equal(actions(0, 0), actions(0, 0))
    drawn = np.array([actions(0, 0), actions(0, 1), actions(1, 0)])
    assert len(np.unique(drawn)) == drawn.size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"env_arg": {"fault": "nan"}},
            r"\(environment 0\) gave nan as its observation\[2\], at step 30 ",
        ),
        (
            {"env_arg": {"fault": "inf", "at": 53}},
            "gave inf as its reward, at step 3 of the episode",
        ),
        ({"eval_env_arg": {"fault": "nan"}}, r"observation\[2\], at step 30 of the evaluation"),
        ({"eval_env_arg": {"fault": "inf", "at": 50}}, "inf as its reward, at step 50 of the eval"),
    ],
)
def test_a_nan_is_traced_to_its_step_and_field_and_kept_out_of_the_checkpoint(options, message):
    with pytest.raises(covey.RunError, match=f"Troubled.*{message}"):
        harness.train(probes.Troubled, "run", **options)
    arrays, header, _ = harness.stored("run")
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert header["ledger"]["best_score"] is None
