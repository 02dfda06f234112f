"""The user's own network, `--network`, between an observation and the features of the heads."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import UsageError, user_code
from covey.experience import Array
from covey.networks.encoder import Encoder, EntityInputs, Inputs
from covey.spec import Field, Network
from covey.system import imports
from covey.system.compilation import cpu_device

_ROUNDING = 1e-3  # how far two processors may disagree on a signature
_EXAMPLES = 3  # entities in the observation that a network is built for


def refuse_other(what: str, now: Sequence[float], then: Sequence[float], when: str) -> None:
    """From two signatures."""
    if (
        len(now) != len(then)
        or np.abs(np.subtract(now, then)).max() > _ROUNDING * np.abs(then).max()
    ):
        raise UsageError(
            f"{what} computes something else than it did {when}. Bring back that definition, or"
            " train the new one from the start."
        )


def signature_of(network: Any, inputs: int) -> list[float]:
    """What a module computes from fixed weights and fixed rows of so many inputs."""
    rng = np.random.default_rng(0)

    def drawn(like: Any) -> np.ndarray:  # a vector may be a variance
        if like.dtype.kind != "f":
            return like
        weights = rng.standard_normal(like.shape, np.float32) / math.sqrt(math.prod(like.shape[:1]))
        return weights if like.ndim > 1 else np.abs(weights)

    with jax.default_device(cpu_device()):
        outputs = jax.jit(lambda net, x: net(x))(
            jax.tree.map(drawn, network), rng.standard_normal((2, inputs), np.float32)
        )
    return list(_projected(outputs, rng))


@dataclass(frozen=True)
class Recipe:
    """Builds the module's structure in any process, as it may hold functions that cannot travel."""

    network: Network
    fields: tuple[Field, ...]
    images: tuple[Field, ...]
    # A name may come to mean another network, and compiled code is looked up by this record.
    definition: int = 0  # tells the classes or functions that have had the name in this process
    signature: tuple[float, ...] = ()  # what it computes from fixed weights and a fixed input
    sets: tuple[tuple[int, int | None], ...] = ()  # the features of entities, and of any edges

    def refuse_other(self, signature: Sequence[float], when: str) -> None:
        refuse_other(f"The network {self.network.name}", self.signature, signature, when)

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
        return jax.tree.map([*leaves, *inputs.entities].__getitem__, self.network.nesting)


class OwnNetwork(eqx.Module):
    weights: dict[str, Array]  # by their paths in the user's module
    recipe: Recipe = eqx.field(static=True)
    size: int = eqx.field(static=True)
    width: int = eqx.field(static=True, default=0)  # of each entity's features, with --act-on

    @classmethod
    def create(cls, network: Network, encoder: Encoder, rng: np.random.Generator) -> Self:
        recipe = Recipe(
            network, encoder.fields, tuple(encoder.images), imports.serial(network.name)
        )
        if encoder.entities:
            recipe = replace(recipe, sets=tuple(encoder.set_sizes))
        module, example = _built(recipe, int(rng.integers(2**31)))
        with user_code(f"The network {network.name}"):
            features = eqx.filter_eval_shape(module, example) if callable(module) else module
        features, each = (
            features if isinstance(features, tuple) and len(features) == 2 else (features, None)
        )
        if encoder.action and getattr(each, "shape", ())[:-1] != (_EXAMPLES,):
            raise UsageError(
                f"With --act-on, --network {network.name} should give a pair: a vector of features"
                " for the whole, and an array with a row of them for each entity."
            )
        if len(getattr(features, "shape", ())) != 1:
            given = getattr(features, "shape", f"a {type(features).__name__}")
            raise UsageError(
                f"--network {network.name} should build an Equinox module that maps one"
                f" observation to a vector of features, and it gave {given}."
            )
        found = jax.tree.leaves_with_path(eqx.filter(module, eqx.is_inexact_array))
        weights = {_name(path): np.asarray(leaf, np.float32) for path, leaf in found}
        recipe = replace(recipe, signature=_signature(recipe, *_built(recipe, 0)))
        return cls(
            weights, recipe, features.shape[0], each.shape[1] if encoder.action and each else 0
        )

    def __call__(self, inputs: Inputs) -> tuple[jax.Array, Array]:
        """[..., size], and any features of each entity, [..., N, width]."""
        module = jax.tree.map_with_path(
            lambda path, leaf: self.weights.get(_name(path), leaf), _structure(self.recipe)
        )
        rows = inputs.vector.shape[:-1]
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(rows)), inputs)
        features = jax.vmap(lambda row: module(self.recipe.observation(row)))(flat)
        features, each = features if isinstance(features, tuple) else (features, None)
        each = each.reshape(*rows, *each.shape[1:]) if self.width else None
        return features.reshape(*rows, self.size), each


@functools.lru_cache(maxsize=16)
def _maker(name: str, definition: int) -> Any:
    """Kept from when the weights were made or loaded, as the working directory may change."""
    return imports.resolve(name)


def _built(recipe: Recipe, seed: int) -> tuple[Any, Any]:
    """The module, and the observation of zeros that it was shown."""
    size = sum(sum(f.choices) or f.size for f in recipe.fields if not f.image)
    make = _maker(recipe.network.name, recipe.definition)
    with jax.ensure_compile_time_eval(), user_code(f"The network {recipe.network.name}"):
        zeros = Inputs(jnp.zeros(size), tuple(jnp.zeros(f.shape) for f in recipe.images))
        example = recipe.observation(
            zeros._replace(entities=tuple(itertools.starmap(_example, recipe.sets)))
        )
        return make(example, jax.random.key(seed)), example


def _example(features: int, edges: int | None) -> EntityInputs:
    found = EntityInputs(jnp.zeros((_EXAMPLES, features)), jnp.ones(_EXAMPLES, bool))
    if edges is None:
        return found
    links = jnp.array([[0, 1], [2, 1]])
    return found._replace(edges=jnp.zeros((2, edges)), links=links, linked=jnp.ones(2, bool))


@functools.lru_cache(maxsize=16)
def _structure(recipe: Recipe) -> Any:
    module, example = _built(recipe, 0)
    here = replace(recipe, signature=_signature(recipe, module, example))
    here.refuse_other(recipe.signature, "when the run began, as its file has been edited since")
    return module


def _signature(recipe: Recipe, module: Any, example: Any) -> tuple[float, ...]:
    rng = np.random.default_rng(0)

    def drawn(like: Any, spread: float) -> np.ndarray:
        return spread * rng.standard_normal(like.shape, np.float32)

    weights, rest = eqx.partition(module, eqx.is_inexact_array)
    weights = jax.tree.map(lambda x: drawn(x, 1 / math.sqrt(math.prod(x.shape[1:]) or 1)), weights)
    # A network may take the root or the logarithm of its input, so one is between 0 and 1.
    observations = jax.tree.map(
        lambda x: np.stack(
            [drawn(x, 2), rng.random(x.shape, np.float32)] if x.dtype.kind == "f" else [x, x]
        ),
        example,
    )
    with (
        jax.ensure_compile_time_eval(),
        jax.default_device(cpu_device()),
        user_code(f"The network {recipe.network.name}"),
    ):
        features = jax.jit(lambda w, x: jax.vmap(eqx.combine(w, rest))(x))(weights, observations)
    return _projected(np.concatenate(jax.tree.leaves(features), axis=None), rng)


def _projected(outputs: Any, rng: np.random.Generator) -> tuple[float, ...]:
    finite = np.nan_to_num(np.asarray(outputs, np.float64).ravel(), posinf=0, neginf=0)
    return tuple((rng.standard_normal((8, len(finite))) * finite).sum(1).tolist())


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
