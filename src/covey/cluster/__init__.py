"""Several machines, through Ray. `connect` is the whole public interface."""

from covey.cluster.connection import connect

__all__ = ["connect"]
