"""A multilayer perceptron on batches."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import UsageError
from covey.experience import Array
from covey.networks.product import product

MAX_WEIGHTS = 50_000_000  # of one layer, and of all the hidden ones

Activation = Literal["tanh", "relu", "silu"]
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class TooLargeError(UsageError):
    pass


class Linear(eqx.Module):
    weight: Array  # [inputs, outputs]
    bias: Array  # [outputs]

    @classmethod
    def orthogonal(
        cls, inputs: int, outputs: int, gain: float, rng: np.random.Generator, *, offset: bool
    ) -> Self:
        """Saxe et al. 2014. Made in NumPy, because JAX would compile each small operation.

        With `offset`, the bias is drawn as the weights of one more input. Otherwise it is zero.
        """
        if inputs * outputs > MAX_WEIGHTS:
            raise TooLargeError(
                f"A layer of {inputs:,} × {outputs:,} weights is over the limit of {MAX_WEIGHTS:,}."
                " Make the spaces or --hidden smaller."
            )
        rows = inputs + offset
        q, r = np.linalg.qr(rng.standard_normal((max(rows, outputs), min(rows, outputs))))
        q *= np.sign(np.diag(r))
        weight = np.ascontiguousarray(gain * (q if rows >= outputs else q.T), np.float32)
        return cls(weight[:inputs], weight[inputs] if offset else np.zeros(outputs, np.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = product(x, self.weight)
        return y + jnp.broadcast_to(self.bias, y.shape)


class BatchNorm(eqx.Module):
    """Ioffe and Szegedy 2015. `networks/normalization.py` sets its statistics."""

    scale: Array
    bias: Array
    mean: Array
    variance: Array

    @classmethod
    def create(cls, size: int) -> Self:
        return cls(*(np.full(size, value, np.float32) for value in (1, 0, 0, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        factor = self.scale * jax.lax.rsqrt(self.variance + 1e-3)
        shift = self.bias - self.mean * factor
        return x * jnp.broadcast_to(factor, x.shape) + jnp.broadcast_to(shift, x.shape)


class MLP(eqx.Module):
    """A multilayer perceptron, [..., inputs] to [..., outputs], with orthogonal first weights."""

    layers: tuple[Linear, ...]
    activation: Activation = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)
    norms: tuple[BatchNorm, ...] = ()  # one for each hidden layer, or none

    @classmethod
    def create(
        cls,
        sizes: Sequence[int],
        activation: Activation,
        rng: np.random.Generator,
        *,
        output_gain: float = 1.0,
        layer_norm: bool = False,
    ) -> Self:
        """`sizes` runs from the input's to the output's."""
        # Without a bias, a normalised layer could not tell an input from a multiple of it.
        hidden = [
            Linear.orthogonal(inputs, outputs, math.sqrt(2), rng, offset=layer_norm)
            for inputs, outputs in pairwise(sizes[:-1])
        ]
        last = Linear.orthogonal(sizes[-2], sizes[-1], output_gain, rng, offset=False)
        return cls((*hidden, last), activation, layer_norm)

    @property
    def outputs(self) -> int:
        return self.layers[-1].bias.shape[-1]

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers[:-1]):
            x = self.activated(self.norms[index](layer(x)) if self.norms else layer(x))
        return self.layers[-1](x)

    def activated(self, x: jax.Array) -> jax.Array:
        if self.layer_norm:
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)
        return _ACTIVATIONS[self.activation](x)
