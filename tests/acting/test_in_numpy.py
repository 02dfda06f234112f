import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey.acting import in_numpy
from covey.acting.compiled import CompiledPolicy
from covey.acting.in_numpy import ROLLOUT, STEP, WEIGHTS

import harness

pytestmark = pytest.mark.skipif(not in_numpy._has_repeatable_products(), reason="needs OpenBLAS")

FUNCTIONS = [
    lambda w, n, x: jnp.tanh(x @ w) + jax.lax.erf_inv(2 * n - 1),
    lambda w, n, x: jax.nn.log_softmax(x + jnp.exp(w).sum(0)[None]),
    lambda w, n, x: jax.nn.softplus(x * 50) * jax.nn.sigmoid(x) + jax.lax.rsqrt(n) ** 3,
    lambda w, n, x: (x - jnp.log(-jnp.log(n))).argmax(-1),
    lambda w, n, x: jnp.concatenate([n[:, ::2], x[:, 1:]], 1).reshape(2, 2, 2)[..., 1],
    lambda w, n, x: jnp.split(n, [1], 1)[1] * n.sum() + n[0, 0] * x[:, :2],
    lambda w, n, x: jax.nn.one_hot((3 * n).astype(int), 3) * jnp.sign(x)[..., None],
    lambda w, n, x: jnp.where((x > 0) | ~(n < 0.5), jnp.log(x), x.min()).clip(-1, 1),
    lambda w, n, x: (x * 300).astype(jnp.uint8) + (jnp.log(x) * 1e10).astype(int) * 1e-9,
    lambda w, n, x: jnp.broadcast_to(n[:, None], (2, 4, 3)) + n[1, 2] * n[:, None, :1],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_computes_what_jax_does_and_as_quietly(function):
    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=(3, 3)), rng.normal(size=(5, 2, 3))  # of 64 bits
    noise = rng.random((5, 2, 3), np.float32)
    program = jax.make_jaxpr(function)(weights, noise[0], rows[0])
    found, quietly = in_numpy.translated(program, [WEIGHTS, ROLLOUT, STEP]), in_numpy.quietly()
    with warnings.catch_warnings(action="error"):
        step = quietly(quietly(found, weights), noise)
        results = [quietly(step, t, row)[0] for t, row in enumerate(rows)]
    for ours, theirs in zip(
        results, jax.vmap(function, (None, 0, 0))(weights, noise, rows), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: jax.lax.broadcast_in_dim(x, (1, 2, 2), (2, 1)),
        lambda x: x.astype(jnp.float16),
        lambda x: jnp.ones((400, 2)) @ x @ jnp.ones((2, 400)),
        lambda x: x.astype(int) // 2,
        lambda x: x.astype(jnp.bfloat16),
        jnp.transpose,
    ],
)
def test_what_it_has_no_counterpart_for_is_left_to_jax(function):
    assert in_numpy.translated(jax.make_jaxpr(function)(np.ones((2, 2))), [STEP]) is None


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("ppo", "CartPole-v1", {}),
        ("impala", "Pendulum-v1", {"distribution": "gaussian"}),
        ("sac", "Pendulum-v1", {"warmup_steps": 0}),
        ("dqn", "CartPole-v1", {"warmup_steps": 0, "initial_epsilon": 0.5}),
    ],
)
def test_the_usual_policies_act_in_numpy_as_in_jax(algorithm, env, options):
    setup, state = harness.started(env, algorithm, **options)
    rng, spec = np.random.default_rng(0), setup.metadata.spaces.spec
    network = jax.tree.map(
        lambda x: x + rng.random(x.shape, "f") if x.dtype == "f" and x.ndim else x,
        state.policies[0],
    )
    policy = CompiledPolicy(network, spec)
    seen = (rng.normal(size=(50, *spec.observation[0].shape)).astype("f"),)
    given = seen, None, policy.noise(rng, 50), np.zeros(50, np.int32), None
    ours = policy.act(*given)
    assert "_leaves" not in vars(policy)  # nothing went to JAX
    theirs = policy._calls.act(policy._leaves, *given)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, theirs)
