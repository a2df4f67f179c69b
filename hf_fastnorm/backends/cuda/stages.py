"""When a kernel computes each of a program's values, and which of them it holds in registers meanwhile.

A statistic needs a pass along the row, and everything that uses it must wait. So a kernel runs in stages, with one pass
between each two. A value that is not held is computed again, from held ones, in every loop that needs it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ...program.program import Program, Store

# The function in csrc/cuda that makes the pass, and the statistic in terms of its result and the further inputs.
STATISTICS = {
    "sum": ("row_sum", "{}"),
    "mean": ("row_sum", "mean_of(row, {})"),
    "largest_magnitude": ("largest_magnitude<{width}>", "{}"),
    "layer_mean": ("row_spread", "{}.mean"),
    "layer_rstd": ("row_spread", "inverse_root({}.variance, {})"),
    "rms_rstd": ("mean_square", "inverse_root({}, {})"),
}


class Pass(NamedTuple):
    function: str
    step: int  # whose values it takes in


class Stage(NamedTuple):
    scalars: tuple[int, ...]  # steps of width 1 that can now be computed
    held: tuple[int, ...]  # wider steps that are now put into registers
    stores: tuple[Store, ...]
    closing: Pass | None


def pass_of(program: Program, index: int) -> Pass:
    step = program.steps[index]
    return Pass(STATISTICS[step.operation][0].format(width=program.steps[step.inputs[0]].width), step.inputs[0])


def stages_of(program: Program, resident: bool, holds_shared: bool) -> tuple[Stage, ...]:
    """`resident`: every load is made once, at the start, and held. `holds_shared`: also those of weights."""
    steps = program.steps
    passes = list(dict.fromkeys(pass_of(program, index) for index in program.statistics))
    ready: list[int] = []  # each step's earliest stage
    for index, step in enumerate(steps):
        after_pass = passes.index(pass_of(program, index)) + 1 if step.operation in STATISTICS else 0
        ready.append(max([after_pass, *(ready[each] for each in step.inputs)]))

    # Storing early frees registers. But a row that will be read again may be the very memory of a result.
    due = {store: ready[store.step] if resident else len(passes) for store in program.stores}
    uses = [(time, store.step) for store, time in due.items()] + [(time, each.step) for time, each in enumerate(passes)]

    loads = {index for index, step in enumerate(steps) if step.columns and step.width > 1}
    shared = {index for index in loads if is_shared(program, index)}
    held = (loads if holds_shared else loads - shared) if resident else set()
    stages = []
    for now in range(len(passes) + 1):
        new = set(held) if now == 0 else set()
        if resident:
            wanted = (step for time, step in uses if time > now)
            known = {index for index, time in enumerate(ready) if time <= now}
            kept = _narrowest(program, sources(program, wanted, known), held | loads) - shared
            new |= kept - held
            held = kept | (held & shared)
        scalars = tuple(index for index, step in enumerate(steps) if step.width == 1 and ready[index] == now)
        stores = tuple(store for store, time in due.items() if time == now)
        stages.append(Stage(scalars, tuple(sorted(new)), stores, passes[now] if now < len(passes) else None))
    return tuple(stages)


def is_shared(program: Program, index: int) -> bool:
    """Whether this step loads what is the same for all rows, and so comes cheaply from the cache."""
    columns = program.steps[index].columns
    return columns is not None and program.inputs[columns.slot].shared


def needed(program: Program, wanted: Iterable[int], known: Collection[int] = ()) -> list[int]:
    """The steps wider than 1 that one loop goes through for `wanted`, in order. It starts from `known` ones."""
    found = set(wanted)
    for index in range(max(found, default=-1), -1, -1):
        if index in found and index not in known and program.steps[index].width > 1:
            found.update(program.steps[index].inputs)
    return sorted(index for index in found if program.steps[index].width > 1)


def sources(program: Program, wanted: Iterable[int], known: Collection[int] = ()) -> set[int]:
    """Where that loop starts from: loads and `known` steps."""
    return {index for index in needed(program, wanted, known) if index in known or program.steps[index].columns}


def row_bytes(program: Program, indices: Iterable[int]) -> int:
    return sum(program.steps[index].width * program.steps[index].dtype.itemsize for index in indices)


def _narrowest(program: Program, values: set[int], available: set[int]) -> set[int]:
    """These values, or earlier ones that they follow from if those take fewer bytes: x, not its float32 copy."""

    def without(index: int) -> set[int]:
        return (values - {index}) | {each for each in program.steps[index].inputs if program.steps[each].width > 1}

    def must_go(index: int) -> bool:  # what follows from weights alone can wait, and a truth is as wide as a float
        cheap = all(is_shared(program, each) for each in sources(program, [index]))
        return index not in available and (cheap or not program.steps[index].dtype.is_floating_point)

    candidates = []
    while True:
        if not any(map(must_go, values)):
            candidates.append(values)
        if not values - available:
            return min(candidates, key=lambda each: row_bytes(program, each))  # the first of equals saves most work
        latest_first = sorted(values - available, reverse=True)
        values = without(min(latest_first, key=lambda index: (not must_go(index), row_bytes(program, without(index)))))
