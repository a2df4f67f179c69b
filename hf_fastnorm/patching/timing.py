"""Times stock and the patched model in turn, and tells a gain from noise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch

# Short work needs many runs to settle: the slowest of replay's waits is 32 calls. Long work has those inside it.
WARM_UPS, WARM_UP_SECONDS = (2, 40), 2.0
PAIRS, PAIRS_SECONDS = (6, 50), 3.0  # with fewer than 6, even a win in every pair could be chance
CHANCE = 0.02  # that the true median lies beyond one end of the spread
RESOLUTION = 1.02  # a smaller difference may come from the order of the runs or their place in memory
SHORT_SECONDS = 0.05  # such a run would feel the change of sides, in the processor's caches and in ours


class Timing(NamedTuple):
    first: list[float]  # the seconds of the patched runs that warmed up
    pairs: list[tuple[float, float]]  # stock's seconds and ours
    may_differ: bool = True  # False if both sides ran the same code

    @property
    def ratios(self) -> list[float]:
        return sorted(stock / patched for stock, patched in self.pairs)

    @property
    def spread(self) -> tuple[float, float]:
        """The sign test's confidence interval for the median ratio. It assumes no distribution of the noise."""
        count = len(self.pairs)
        tails = (sum(math.comb(count, wins) for wins in range(most + 1)) / 2**count for most in range(1, count))
        outliers = sum(tail <= CHANCE for tail in tails)
        return self.ratios[outliers], self.ratios[-1 - outliers]

    @property
    def is_noise(self) -> bool:
        low, high = self.spread
        return not self.may_differ or (low <= RESOLUTION and high >= 1 / RESOLUTION)

    @property
    def speedup(self) -> float:
        return 1.0 if self.is_noise else median(self.ratios)

    def __str__(self) -> str:
        stock, patched = (median(side) for side in zip(*self.pairs, strict=True))
        answer = "no gain or loss beyond the noise" if self.is_noise else f"{self.speedup:.2f}x stock"
        low, high = self.spread
        extra = max(sum(self.first) - len(self.first) * patched, 0)
        return (
            f"Speed: {answer}{', which is slower' if self.speedup < 1 else ''} "
            f"(spread {low:.2f}x to {high:.2f}x, from {len(self.pairs)} interleaved pairs). "
            f"A run takes {_duration(patched)}, and stock's {_duration(stock)}.\n"
            f"First run: {_duration(self.first[0])}. "
            f"Warming up cost {_duration(extra)} in all, over the first {len(self.first)} runs."
        )


class Timed:
    """Wraps a function, and keeps the time of its last call, with all that it has queued on the devices."""

    def __init__(self, function: Callable[..., Any], devices: Iterable[torch.device]) -> None:
        self._function, self.seconds = function, math.nan
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}

    def __call__(self, *args: Any) -> Any:
        start = self._now()
        result = self._function(*args)
        self.seconds = self._now() - start
        return result

    def _now(self) -> float:
        if torch.cuda.is_initialized():  # an offloaded model has no weight there
            torch.cuda.synchronize()
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return perf_counter()


def time_in_pairs(
    stock: Callable[[], float], patched: Callable[[], float], stock_seconds: float, first: float, may_differ: bool
) -> Timing:
    """The functions run a side and give its seconds. Each side has run already, and the numbers are those times."""
    # All ranks must run equally often, so there no count may depend on a clock.
    in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()

    def runs(limits: tuple[int, int], seconds: float) -> int:
        return limits[0] if in_lockstep else min(max(int(seconds / stock_seconds), limits[0]), limits[1])

    def settled(side: Callable[[], float]) -> float:
        if stock_seconds < SHORT_SECONDS and not in_lockstep:
            side()
        return side()

    timing = Timing([first, *(patched() for _ in range(runs(WARM_UPS, WARM_UP_SECONDS)))], [], may_differ)
    for _ in range(2):  # among few pairs, one disturbed run hides any gain
        for _ in range(runs(PAIRS, PAIRS_SECONDS)):
            # Each side goes first in turn, so that a drift favours neither.
            seconds = {
                side: settled(side) for side in ((patched, stock) if len(timing.pairs) % 2 else (stock, patched))
            }
            timing.pairs.append((seconds[stock], seconds[patched]))
        if not (in_lockstep or (timing.is_noise and may_differ)):
            break
    return timing


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.1 else 2}f} ms"
