"""Keeps the regions' counts true: a trial run is no call, and a CUDA graph's launch is one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Counters = Callable[[], list[Counter[str]]]  # a region makes its counter at its first call
Increases = list[tuple[Counter[str], Counter[str]]]  # a counter, and what was added to it


@contextmanager
def uncounted(counters: Counters) -> Iterator[Increases]:
    """Takes back what is counted inside, and puts that in the list."""
    before, increases = {id(each): each.copy() for each in counters()}, list[tuple[Counter[str], Counter[str]]]()
    try:
        yield increases
    finally:
        for counter in {id(each): each for each in counters()}.values():
            if increase := counter - before.get(id(counter), Counter()):
                increases.append((counter, increase))
                counter -= increase


def count(increases: Increases, times: int) -> None:
    for counter, increase in increases if times else ():
        counter.update({label: each * times for label, each in increase.items()})
