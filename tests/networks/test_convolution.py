import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey.algorithms.protocol import Progress
from covey.envs.spaces.translation import Spaces, View
from covey.networks.convolution import ConvNet, Layer, blocks, layout, patches
from covey.networks.encoder import Encoder
from covey.networks.product import targeting
from covey.spec import Field, Image
from covey.system import storage

import harness
import probes


def field_of(shape, dtype=np.uint8, **view):
    return Spaces(Box(0, 255, shape, dtype), Discrete(2), View(**view)).spec.seen[0]


@pytest.mark.parametrize("layer", [Layer(5, 8, 4), Layer(5, 4, 2), Layer(5, 3, 1)])
def test_a_product_with_the_patches_is_a_convolution(layer):
    rng, (_, k, s) = np.random.default_rng(0), layer
    x, kernel = rng.normal(size=(2, 19, 14, 3)), rng.normal(size=(k, k, 3, 5))
    windows = np.lib.stride_tricks.sliding_window_view(x, (k, k), axis=(1, 2))[:, ::s, ::s]
    by_blocks = kernel.reshape(k // s, s, k // s, s, 3, 5).swapaxes(1, 2).reshape(-1, 5)
    np.testing.assert_allclose(
        np.asarray(patches(blocks(x, layer), layer)) @ by_blocks,
        np.einsum("nhwcij,ijco->nhwo", windows, kernel),
        atol=1e-4,
    )


def test_four_frames_of_84_get_the_nature_network():
    network = ConvNet.create(field_of((84, 84), frames=4), np.random.default_rng(0))
    shapes = [layer.weight.shape for layer in (*network.filters, network.dense)]
    assert shapes == [(8 * 8 * 4, 32), (4 * 4 * 32, 64), (3 * 3 * 64, 64), (7 * 7 * 64, 512)]


def test_every_size_gets_layers_that_fit_and_leave_few_cells():
    for height in range(5, 700, 3):
        for width in (5, height, 2 * height):
            cells = np.array([height, width])
            for layer in layout(height, width)[0]:
                cells = layer.after(cells)
            assert cells.min() >= 1
            assert cells.prod() <= 144 or cells.min() < 4


def test_the_channel_axis_and_the_size_of_a_batch_change_no_feature():
    pixels = np.random.default_rng(0).integers(256, size=(300, 9, 7, 3), dtype=np.uint8)
    last, first = (
        ConvNet.create(field_of(shape), np.random.default_rng(0))
        for shape in [(9, 7, 3), (3, 9, 7)]
    )
    call = jax.jit(ConvNet.__call__)
    np.testing.assert_allclose(
        call(last, pixels)[-5:], call(first, np.moveaxis(pixels[-5:], 3, 1)), atol=1e-5
    )


@pytest.mark.parametrize(
    ("shape", "options", "sides"),
    [
        ((84, 84), {}, (84, 84)),
        ((3, 48, 64), {}, (48, 64)),
        ((7, 7, 20), {}, (7, 7)),
        ((20, 7, 7), {"dtype": np.float32}, (7, 7)),
        ((4, 48, 64, 3), {}, (48, 64)),
        ((6, 8, 10), {"channels": "first"}, (8, 10)),
        ((6, 8, 10), {"channels": "last"}, (6, 8)),
        ((6, 8, 10), {"channels": "none"}, None),
        ((3, 3, 3), {}, None),
        ((2, 64, 3), {}, None),
        ((10, 30), {"dtype": np.float32}, None),
    ],
)
def test_a_picture_is_known_by_its_shape(shape, options, sides):
    image = field_of(shape, **options).image
    assert (image and (image.height, image.width)) == sides


@pytest.mark.parametrize("shape", [(8, 8, 8), (6, 8, 10)])
def test_an_ambiguous_channel_axis_is_refused_with_the_option_to_set(shape):
    with pytest.raises(covey.UsageError, match=r"observation\['camera'\].*--image-channels"):
        harness.train(lambda: probes.Spot(shape, in_dict=True), "run")


def test_a_standardised_image_loses_its_background_and_keeps_its_contrasts():
    spec = Spaces(Box(0, 255, (5, 5), np.uint8), Discrete(2)).spec
    frames = np.tile(np.arange(25, dtype=np.uint8).reshape(5, 5), (3, 1, 1, 1))
    frames[1, 0, 0, :2] += np.uint8([60, 80])
    rollout = harness.rollout_of([0, 0], observation=frames)
    (seen,) = Encoder.create(spec, normalize=True).including(rollout)((frames[1],)).images
    assert seen.ravel().tolist() == pytest.approx(np.log1p([3, 4] + [0] * 23))  # the spread is 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env_arg"),
    [("apex", {}), ("sac", {"continuous": True, "in_dict": True, "shape": (8, 8, 3)})],
)
def test_a_task_is_learned_from_pixels(algorithm, env_arg):
    options = {"hidden": [32], "batch_size": 32, "updates_per_step": 0.5, "learning_rate": 0.002}
    options |= {"steps": 1200, "replay_capacity": 3000, "warmup_steps": 300}
    run = harness.train(probes.Spot, "run", algorithm, env_arg=env_arg, **options)
    assert covey.evaluate(run, episodes=100, checkpoint="latest").mean >= 0.95
    rows = storage.read(next((run.path / "replay").iterdir())).arrays
    assert rows["observation/0"].dtype == np.uint8


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "td3", "dqn"])
def test_every_other_algorithm_trains_the_convolution(algorithm):
    raw = {"normalize_observations": False, "normalize_rewards": False}  # its data is constant
    setup, train_state = harness.started(
        probes.Spot, algorithm, env_arg={"continuous": algorithm == "td3"}, frame_stack=2, **raw
    )
    rule, start = setup.config.algorithm, Progress(np.float32(0))
    data = train_state.buffer.example(setup.metadata.example(train_state.policies[0])).data
    data = jax.tree.map(lambda x: x if x.dtype == bool else np.ones_like(x), data)

    def filters_after_a_step(state):
        state, _ = rule.step(state, rule.prepare(state, data, start), jax.random.key(0), start)
        return rule.policy(state, start).torso.convolutions[0].filters[0].weight

    before = train_state.policies[0].torso.convolutions[0].filters[0].weight
    assert before.shape == (3 * 3 * 2, 16)
    assert not np.allclose(jax.jit(filters_after_a_step)(train_state.algorithm), before, atol=1e-5)


@pytest.mark.parametrize("side", [7, 21, 66])
def test_the_convolution_for_a_gpu_is_the_same_function(side):
    rng = np.random.default_rng(0)
    field = Field((side, side + 3, 3), "uint8", image=Image(side, side + 3, 3, 0, 255))
    network, pixels = (
        ConvNet.create(field, rng),
        rng.integers(256, size=(2, *field.shape), dtype=np.uint8),
    )
    with targeting(threads=0):
        traced = jax.jit(lambda x: network(x)).trace(pixels)
    assert "conv_general_dilated" in str(traced.jaxpr)
    assert "optimization_barrier" not in str(traced.jaxpr)
    np.testing.assert_allclose(
        traced.lower().compile()(pixels), jax.jit(lambda x: network(x))(pixels), atol=1e-4
    )


def test_chunks_of_a_batch_give_the_gradient_of_xlas_own_convolution():
    rng = np.random.default_rng(0)
    network = ConvNet.create(field_of((84, 84), frames=4), rng)
    pixels = rng.integers(256, size=(9, 4, 84, 84), dtype=np.uint8)
    found = []
    for threads in (0, 1):
        with targeting(threads):
            traced = jax.jit(jax.grad(lambda net: (net(pixels) ** 2).mean())).trace(network)
        assert ("scan" in str(traced.jaxpr)) == bool(threads)
        found.append(jax.tree.leaves(traced.lower().compile()(network)))
    for whole, chunked in zip(*found, strict=True):
        np.testing.assert_allclose(chunked, whole, atol=1e-4 * np.abs(whole).max())
