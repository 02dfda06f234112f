"""The user's own network, `--network`, between an observation and the features of the heads."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey import imports
from covey.errors import UsageError, user_code
from covey.networks.encoder import Encoder, Inputs
from covey.rollout import Array
from covey.spec import Field, Network


@dataclass(frozen=True)
class Recipe:
    """Builds the module's structure in any process, as it may hold functions that cannot travel."""

    network: Network
    fields: tuple[Field, ...]
    images: tuple[Field, ...]

    def observation(self, inputs: Inputs) -> Any:
        """One row's inputs, in the structure of the observation space."""
        numbers = sum(f.size for f in self.fields if not (f.choices or f.image))
        starts, images, leaves = [0, numbers], zip(inputs.images, self.images, strict=True), []
        for each in self.fields:
            if each.image:
                pixels, seen = next(images)
                assert seen.image is not None
                low, high = seen.image.low, seen.image.high
                leaves.append((pixels.astype(jnp.float32) - low) / (high - low))
                continue
            start = starts[bool(each.choices)]
            starts[bool(each.choices)] = end = start + (sum(each.choices) or each.size)
            leaves.append(inputs.vector[start:end].reshape(-1 if each.choices else each.shape))
        return jax.tree.map(leaves.__getitem__, self.network.nesting)


class OwnNetwork(eqx.Module):
    weights: dict[str, Array]  # by their paths in the user's module
    recipe: Recipe = eqx.field(static=True)
    size: int = eqx.field(static=True)

    @classmethod
    def create(cls, network: Network, encoder: Encoder, rng: np.random.Generator) -> Self:
        recipe = Recipe(network, encoder.fields, tuple(encoder.images))
        module, example = _built(recipe, int(rng.integers(2**31)))
        with user_code(f"The network {network.name}"):
            features = eqx.filter_eval_shape(module, example) if callable(module) else module
        if len(getattr(features, "shape", ())) != 1:
            given = getattr(features, "shape", f"a {type(features).__name__}")
            raise UsageError(
                f"--network {network.name} should build an Equinox module that maps one"
                f" observation to a vector of features, and it gave {given}."
            )
        found = jax.tree.leaves_with_path(eqx.filter(module, eqx.is_inexact_array))
        weights = {_name(path): np.asarray(leaf, np.float32) for path, leaf in found}
        return cls(weights, recipe, features.shape[0])

    def __call__(self, inputs: Inputs) -> jax.Array:
        """[..., size]."""
        module = jax.tree.map_with_path(
            lambda path, leaf: self.weights.get(_name(path), leaf), _structure(self.recipe)
        )
        rows = inputs.vector.shape[:-1]
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(rows)), inputs)
        features = jax.vmap(lambda row: module(self.recipe.observation(row)))(flat)
        return features.reshape(*rows, self.size)


def _built(recipe: Recipe, seed: int) -> tuple[Any, Any]:
    """The module, and the observation of zeros that it was shown."""
    size = sum(sum(f.choices) or f.size for f in recipe.fields if not f.image)
    make = imports.resolve(recipe.network.name)
    with jax.ensure_compile_time_eval(), user_code(f"The network {recipe.network.name}"):
        zeros = Inputs(jnp.zeros(size), tuple(jnp.zeros(f.shape) for f in recipe.images))
        example = recipe.observation(zeros)
        return make(example, jax.random.key(seed)), example


@functools.lru_cache(maxsize=16)
def _structure(recipe: Recipe) -> Any:
    return _built(recipe, 0)[0]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
