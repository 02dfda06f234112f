"""The convolutional network for an image, with layers chosen from its size."""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from covey.networks.mlp import Linear
from covey.networks.product import THREADS
from covey.spec import Field, Image

_MAX_CELLS = 144  # before the dense layer, whose weights grow with them
_CHUNK = 64  # a large batch goes in chunks, since its patches would take gigabytes
_CACHED = 250_000  # floats of patches that fit in a core's own cache


class Layer(NamedTuple):
    channels: int
    kernel: int  # a multiple of the stride
    stride: int

    def after(self, side: int) -> int:
        return (side - self.kernel) // self.stride + 1


def layout(height: int, width: int) -> tuple[list[Layer], int]:
    """The convolutions that fit an image, and the size of the dense layer after them."""
    side = min(height, width)
    if side >= 64:  # Mnih et al. 2015
        layers, dense = [Layer(32, 8, 4), Layer(64, 4, 2), Layer(64, 3, 1)], 512
    elif side >= 16:
        layers, dense = [Layer(16, 4, 2), Layer(32, 4, 2)], 256
    else:
        layers, dense = [Layer(16, 3, 1)], 128
    for layer in layers:
        height, width = layer.after(height), layer.after(width)
    while height * width > _MAX_CELLS and min(height, width) >= 4:
        layers.append(Layer(64, 4, 2))
        height, width = layers[-1].after(height), layers[-1].after(width)
    return layers, dense


class ConvNet(eqx.Module):
    """[..., *field.shape] to [..., size], with ReLU after every layer."""

    filters: tuple[Linear, ...]
    dense: Linear
    field: Field = eqx.field(static=True)

    @classmethod
    def create(cls, field: Field, rng: np.random.Generator) -> Self:
        def linear(inputs: int, outputs: int) -> Linear:
            return Linear.orthogonal(inputs, outputs, math.sqrt(2), rng, offset=False)

        assert field.image is not None
        height, width = field.image.height, field.image.width
        layers, dense = layout(height, width)
        channels, filters = field.size // (height * width), []
        for layer in layers:
            filters.append(linear(layer.kernel**2 * channels, layer.channels))
            height, width, channels = layer.after(height), layer.after(width), layer.channels
        return cls(tuple(filters), linear(height * width * channels, dense), field)

    @property
    def size(self) -> int:
        return len(self.dense.bias)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        rows = pixels.shape[: pixels.ndim - len(self.field.shape)]
        x = self._convolved(pixels.reshape(-1, *self.field.shape))
        return jax.nn.relu(self.dense(x)).reshape(*rows, -1)

    def _convolved(self, pixels: jax.Array) -> jax.Array:
        """A lone thread is much quicker on a few images at a time. Several need more to share."""
        image, threads = self.field.image, THREADS.get()
        assert image is not None
        x, (layers, _) = _channels_last(pixels, image), layout(image.height, image.width)

        def scaled(x: jax.Array) -> jax.Array:
            return (x.astype(jnp.float32) - image.low) * (1 / (image.high - image.low))

        if not threads:
            x = scaled(x)
            for layer, weights in zip(layers, self.filters, strict=True):
                x = jax.nn.relu(_by_xla(x, layer, weights))
            return x.reshape(len(x), -1)

        def of_blocks(x: jax.Array) -> jax.Array:
            for index, (layer, weights) in enumerate(zip(layers, self.filters, strict=True)):
                # Bytes are quicker to move about than floats, so they are scaled last.
                x = patches(blocks(x, layer), layer) if index else scaled(patches(x, layer))
                y = checkpoint_name(weights(x.reshape(-1, x.shape[-1])), "convolved")
                x = jax.nn.relu(y).reshape(*x.shape[:-1], -1)
            return x.reshape(len(x), -1)

        x = blocks(x, layers[0])
        chunk = max(_CACHED // self._patch_floats(image), 1) if threads == 1 else _CHUNK
        if len(x) <= 4 * chunk:
            return of_blocks(x)
        # The gradient makes each chunk's patches again, as that is quicker than fetching them.
        kept = jax.checkpoint_policies.save_only_these_names("convolved")
        chunks = jnp.pad(x, [(0, -len(x) % chunk), (0, 0), (0, 0), (0, 0)])
        chunks = chunks.reshape(-1, chunk, *x.shape[1:])
        found = jax.lax.map(jax.checkpoint(of_blocks, prevent_cse=False, policy=kept), chunks)
        return jax.lax.collapse(found, 0, 2)[: len(x)]

    def _patch_floats(self, image: Image) -> int:
        """Of one image, at the layer where they are most."""
        height, width, most = image.height, image.width, 0
        for layer, weights in zip(layout(height, width)[0], self.filters, strict=True):
            height, width = layer.after(height), layer.after(width)
            most = max(most, height * width * len(weights.weight))
        return most


def blocks(x: jax.Array, layer: Layer) -> jax.Array:
    """[N, H, W, C] to squares of the stride, [N, H / stride, W / stride, stride² × C]."""
    count, stride = len(x), layer.stride
    height, width = x.shape[1] // stride, x.shape[2] // stride
    x = x[:, : height * stride, : width * stride].reshape(count, height, stride, width, -1)
    # Without the barrier, XLA repeats this and all before it for each shift of the patches.
    return jax.lax.optimization_barrier(x.swapaxes(2, 3).reshape(count, height, width, -1))


def patches(blocks: jax.Array, layer: Layer) -> jax.Array:
    """`blocks` to each output cell's window, [N, H', W', kernel² × C].

    A convolution is then a matrix product. XLA's own is no faster on a CPU, and its gradient is
    many times slower inside the `lax.scan` that repeats every update.
    """
    (_, height, width, _), reach = blocks.shape, layer.kernel // layer.stride
    shifted = [
        blocks[:, i : height - reach + 1 + i, j : width - reach + 1 + j]
        for i in range(reach)
        for j in range(reach)
    ]
    return jnp.concatenate(shifted, axis=-1)


def _by_xla(x: jax.Array, layer: Layer, weights: Linear) -> jax.Array:
    """XLA's own convolution, with the weights that multiply `patches`."""
    stride, reach = layer.stride, layer.kernel // layer.stride
    kernel = weights.weight.reshape(reach, reach, stride, stride, -1).swapaxes(1, 2)
    kernel = kernel.reshape(layer.kernel, layer.kernel, -1, layer.channels)
    axes = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=axes)
    return y + jnp.broadcast_to(weights.bias, y.shape)


def _channels_last(pixels: jax.Array, image: Image) -> jax.Array:
    x = pixels.reshape(len(pixels), -1, image.height, image.width, image.channels_last)
    return jnp.moveaxis(x, 1, 3).reshape(len(pixels), image.height, image.width, -1)
