"""A column of the replay buffer that lies in a GPU's memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array


class DeviceColumn:
    """What `Ring` asks of an array. Only indexing, which a checkpoint does, waits for the GPU."""

    def __init__(self, shape: tuple[int, ...], dtype: str, device: jax.Device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device

    @functools.cached_property
    def _rows(self) -> jax.Array:
        return jnp.zeros(
            self._shape, jax.dtypes.canonicalize_dtype(self._dtype), device=self._device
        )

    def take(self, slots: np.ndarray, axis: int) -> jax.Array:
        return _taken(self._rows, slots, axis)

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        padded = np.resize(slots, 1 << len(slots).bit_length())  # each size is compiled anew
        return np.asarray(self.take(padded, 0), self._dtype)[: len(slots)]

    def __setitem__(self, slots: np.ndarray, rows: Array) -> None:
        self._rows = _written(self._rows, slots, rows)


@functools.partial(jax.jit, static_argnums=2)
def _taken(column: jax.Array, slots: Array, axis: int) -> jax.Array:
    return column.take(slots, axis, mode="clip")


@functools.partial(jax.jit, donate_argnums=0)
def _written(column: jax.Array, slots: Array, rows: Array) -> jax.Array:
    return column.at[slots].set(rows, unique_indices=True)
