"""Progress callbacks, time estimates and sharding."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

Progress = Callable[[str, float], None]
"""Called with the current activity and the completed fraction in [0, 1]. It may raise `Cancelled`."""


def ignore_progress(activity: str, fraction: float) -> None:
    """Discard a progress report."""


def scale_progress(progress: Progress, index: float, count: float, span: float = 1) -> Progress:
    """Return a callback that maps [0, 1] to [`index`, `index` + `span`] out of `count` units of `progress`."""
    return lambda activity, fraction: progress(activity, (index + fraction * span) / count)


class EtaEstimator:
    """Estimate the remaining time from recent samples only, since a resumed job skips finished work instantly."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=600)

    def estimate_seconds_left(self, fraction: float) -> int | None:
        """Record the completed `fraction` and return the remaining seconds; None without recent progress."""
        now = time.monotonic()
        self._samples.append((now, fraction))
        start_time, start_fraction = self._samples[len(self._samples) // 3]
        return (
            round((1 - fraction) * (now - start_time) / (fraction - start_fraction))
            if fraction > start_fraction
            else None
        )


class Shard(NamedTuple):
    """Partition `number` of `shard_count`, 1-based. Only an unsharded run finalizes the output."""

    number: int = 1
    shard_count: int = 1

    def select_units[Unit](self, units: Sequence[Unit]) -> Sequence[Unit]:
        """Return this shard's round-robin subset of `units`."""
        return units[self.number - 1 :: self.shard_count]


UNSHARDED = Shard()
