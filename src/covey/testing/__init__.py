"""Tiny environments with known answers, and the checks that Covey's own algorithms pass."""

from covey.testing.checks import check_learns, check_repeatable
from covey.testing.probes import Aim, Cash, Delayed, Match

__all__ = ["Aim", "Cash", "Delayed", "Match", "check_learns", "check_repeatable"]
