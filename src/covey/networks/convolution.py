"""The convolutional network for an image, with layers chosen from its size."""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.mlp import Linear
from covey.networks.product import ON_GPU
from covey.spec import Field, Image

_MAX_CELLS = 144  # before the dense layer, whose weights grow with them
_MAX_ROWS, _CHUNK = 256, 64  # a larger batch goes in chunks, since its patches would take gigabytes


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
        pixels = pixels.reshape(-1, *self.field.shape)
        if len(pixels) <= _MAX_ROWS or ON_GPU.get():
            return self._of_batch(pixels).reshape(*rows, -1)
        features = jax.lax.map(lambda one: self._of_batch(one[None]), pixels, batch_size=_CHUNK)
        return features.reshape(*rows, -1)

    def _of_batch(self, pixels: jax.Array) -> jax.Array:
        image = self.field.image
        assert image is not None
        x = _channels_last(pixels, image)
        layers, _ = layout(image.height, image.width)
        for index, (layer, weights) in enumerate(zip(layers, self.filters, strict=True)):
            x = x if ON_GPU.get() else patches(x, layer)
            if not index:  # only now, as bytes are quicker to move about than floats
                x = (x.astype(jnp.float32) - image.low) * (1 / (image.high - image.low))
            if ON_GPU.get():
                x = jax.nn.relu(_convolved(x, layer, weights))
            else:
                x = jax.nn.relu(weights(x.reshape(-1, x.shape[-1]))).reshape(*x.shape[:-1], -1)
        return jax.nn.relu(self.dense(x.reshape(len(x), -1)))


def patches(x: jax.Array, layer: Layer) -> jax.Array:
    """[N, H, W, C] to each output cell's window, [N, H', W', kernel² × C].

    A convolution is then a matrix product. XLA's own is no faster on a CPU, and its gradient is
    many times slower inside the `lax.scan` that repeats every update.
    """
    count, stride, reach = len(x), layer.stride, layer.kernel // layer.stride
    height, width = x.shape[1] // stride, x.shape[2] // stride
    blocks = x[:, : height * stride, : width * stride].reshape(count, height, stride, width, -1)
    blocks = blocks.swapaxes(2, 3).reshape(count, height, width, -1)
    shifted = [
        blocks[:, i : height - reach + 1 + i, j : width - reach + 1 + j]
        for i in range(reach)
        for j in range(reach)
    ]
    return jnp.concatenate(shifted, axis=-1)


def _convolved(x: jax.Array, layer: Layer, weights: Linear) -> jax.Array:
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
