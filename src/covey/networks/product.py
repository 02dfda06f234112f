"""A layer's matrix product, with a gradient that suits XLA on a CPU."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

# Of the code that is being traced: the CPU threads that will run it, or 0 for a GPU.
THREADS = ContextVar("THREADS", default=1)


@contextmanager
def targeting(threads: int) -> Iterator[None]:
    """Around the tracing of code. On a GPU, XLA's own products and convolutions are best."""
    token = THREADS.set(threads)
    try:
        yield
    finally:
        THREADS.reset(token)


def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """[..., inputs] and [inputs, outputs] to [..., outputs]."""
    return _on_cpu(x, weight) if THREADS.get() else jax.numpy.matmul(x, weight)


@functools.partial(jax.jit, inline=True)  # without it, `vmap` over a NumPy constant fails
def _on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _product(x, weight)


@jax.custom_jvp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight


def _with_change(given: tuple[jax.Array, jax.Array], changes: tuple[Any, Any]) -> tuple[Any, Any]:
    (x, weight), (dx, dweight), terms = given, changes, []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx @ weight)
    if not isinstance(dweight, SymbolicZero):
        change = _of_weights(jax.lax.collapse(x[None], 0, x.ndim), dweight)
        terms.append(change.reshape(*x.shape[:-1], weight.shape[1]))
    return _product(x, weight), sum(terms[1:], terms[0])


def _of_weights(x: jax.Array, dweight: jax.Array) -> jax.Array:
    """x @ dweight, written so that in its transpose, xᵀg, the narrower factor is turned first.

    XLA's quick kernels take no transposed left factor, and its others have half their speed or
    less. The barriers keep it from folding the turn back into the product.
    """
    held, dot = jax.lax.optimization_barrier, jax.numpy.tensordot
    inputs, outputs = dweight.shape
    if inputs <= outputs:
        return dot(held(x.T), dweight, (0, 0))
    return held(dot(held(dweight.T), x, (1, 1))).T


_product.defjvp(_with_change, symbolic_zeros=True)
