"""Keeps the report's counts true at little cost: a trial run is no call, and a play stands for many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

Increase = tuple[Counter[str], str, int]  # a counter, a label, and what is added under that


class Tally:
    """Counts how often something has run, each time with the same increases."""

    def __init__(self, increases: Sequence[Increase]) -> None:
        self.increases, self.times = increases, 0


class Counts:
    """One module's counts. They hold nothing else, so a report can read them after the model has been freed."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()  # by how they were served
        self.unit: Counts | None = None  # of the module whose trace last took this one in, or its own
        self.refusal: str | None = None  # the latest reason why the module ran its own Python
        self.is_gap = False  # no trace has held it since
        self._tallies: dict[Hashable, Tally] = {}

    def tally(self, increases: Sequence[Increase]) -> Tally:
        key = tuple((id(counter), label, amount) for counter, label, amount in increases)
        return self._tallies.setdefault(key, Tally(increases))

    def settle(self) -> None:
        """Adds the tallies to their counters."""
        for tally in [*self._tallies.values()]:
            times, tally.times = tally.times, 0
            for counter, label, amount in tally.increases if times else ():
                counter[label] += amount * times


@contextmanager
def uncounted(counters: Iterable[Counter[str]]) -> Iterator[list[Increase]]:
    """Takes back what is counted inside, and puts that in the list."""
    before, increases = {id(counter): (counter, dict(counter)) for counter in counters}, list[Increase]()
    try:
        yield increases
    finally:
        for counter, earlier in before.values():
            for label, count in [*counter.items()]:
                if amount := count - earlier.get(label, 0):
                    increases.append((counter, label, amount))
                    counter -= Counter({label: amount})
