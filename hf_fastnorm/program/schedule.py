"""Shares the calls of a decomposition between programs and torch.

Mostly one program does it all. Where a back end lacks an operation, such as `exp` on the CPU or LayerNorm's gradient,
torch runs that call before the programs or after them, along with the calls that have to go with it.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..bits import same_bits
from ..errors import Declined, declining
from .aten_calls import AtenCall, AtenTensor, calls_between
from .evaluate import evaluate
from .lower import Lowered, View, is_column_sum, lower
from .moves import is_move, is_view
from .probes import Scale, is_dense
from .program import FLOAT_DTYPES, Slot
from .spellings import STATISTIC_CALLS, Outline

Supports = Callable[[str, torch.dtype], bool]


class Work(NamedTuple):
    """To compute the results from the given values."""

    given: tuple[AtenTensor, ...]
    results: tuple[AtenTensor, ...]
    scale: Scale
    # Forward, the original code can run instead, so a call that no program can hold is a reason to decline.
    has_original: bool = True
    least_calls: int = 2  # that a program without a statistic must replace, to be worth its launch


class Schedule(NamedTuple):
    before: list[AtenCall]
    programs: list[Lowered]
    after: list[AtenCall]
    loaded: dict[AtenTensor, None]  # by the programs
    stored: dict[AtenTensor, torch.dtype]  # by them, and as what


class _Place(enum.Enum):
    READY = enum.auto()  # given, or made by torch before the programs
    PROGRAM = enum.auto()
    AFTER = enum.auto()


def by_torch(work: Work) -> Schedule:
    return Schedule([], [], calls_between(work.given, work.results), {}, {})


def schedule(work: Work, supports: Supports) -> Schedule:
    """Raises `Declined`, if the work has an original."""
    sharing = _Sharing(work, supports)
    wanted = dict.fromkeys(value for result in work.results for value in sharing.from_programs(result, is_result=True))
    ready = {*work.given, *(value for value, place in sharing.places.items() if place is _Place.READY)}

    programs = []
    for rows, results in _by_rows(wanted, ready).items():
        if not any(_is_worthwhile(ready, result, work.least_calls) for result in results):
            continue
        try:
            programs.append(_checked(lower(ready, results, rows, work.scale)))
        except Declined:
            if work.has_original:
                raise
    if not programs and work.has_original:
        lacking = f": {sharing.lacking[0]} is left to torch on this device" if sharing.lacking else ""
        raise Declined(f"a kernel would be no faster{lacking}")

    loaded = {view.value: None for each in programs for view in each.views[: len(each.program.inputs)]}
    stored = {
        view.value: slot.dtype
        for each in programs
        for view, slot in zip(each.views[len(each.program.inputs) :], each.program.results, strict=True)
    }
    before = calls_between(work.given, loaded)
    known = {*work.given, *stored, *(value for call in before for value in call.results if value is not None)}
    return Schedule(before, programs, calls_between(known, work.results), loaded, stored)


def require_expressible(work: Work) -> None:
    """Raises `Declined` if no back end could have a program for some call."""
    sharing = _Sharing(work, lambda operation, dtype: True)
    with declining("no program could be made of it"):
        for result in work.results:
            sharing.place(result)


class _Sharing:
    def __init__(self, work: Work, supports: Supports) -> None:
        self._work, self._supports = work, supports
        self.places = dict.fromkeys(work.given, _Place.READY)
        self.lacking: list[str] = []
        self._is_light = cache(self._find_light)

    def place(self, value: AtenTensor) -> _Place:
        if value not in self.places:
            assert value.call is not None
            reads = self._reads_in_program(value)
            inputs = value.call.inputs if reads is None else reads
            places = [self.place(each) for each in inputs]
            # A sum over all rows is whole only when the program has ended.
            waits = any(p is _Place.PROGRAM and is_column_sum(each) for p, each in zip(places, inputs, strict=True))
            if waits or _Place.AFTER in places:
                self.places[value] = _Place.AFTER
            elif reads is not None:
                self.places[value] = _Place.PROGRAM
            else:
                self.places[value] = _Place.READY if all(map(self._is_light, inputs)) else _Place.AFTER
        return self.places[value]

    def _reads_in_program(self, value: AtenTensor) -> list[AtenTensor] | None:
        """None if torch must make the value."""
        call = value.call
        assert call is not None
        if is_move(call):
            return call.inputs
        if is_column_sum(value) and not self._work.has_original:
            terms = call.inputs[0].probe
            fits = is_dense(terms) and terms.stride(-1) == 1 and terms.dtype == value.probe.dtype
            return call.inputs if fits and self._supports("column_sum", torch.float32) else None
        try:
            outline = Outline(value)
        except Declined:
            if self._work.has_original:
                raise
            return None
        lacking = [name for name, dtype in outline.operations if not self._supports(name, dtype)]
        self.lacking += lacking
        return None if lacking else outline.inputs

    def _find_light(self, value: AtenTensor) -> bool:
        """Whether little is lost if torch makes it: it takes only casts and views, or has one number for each row."""
        call = value.call
        if self.place(value) is not _Place.PROGRAM or call is None:
            return self.place(value) is _Place.READY
        is_small = value.probe.shape[-1:].numel() == 1 and call.name not in STATISTIC_CALLS
        is_cast = call.name == "_to_copy" and value.probe.dtype in FLOAT_DTYPES
        return (is_small or is_cast or is_view(call) or call.name == "full") and all(map(self._is_light, call.inputs))

    def from_programs(self, value: AtenTensor, is_result: bool = False) -> Iterator[AtenTensor]:
        """What programs must store, so that torch can finish this value."""
        place, call = self.place(value), value.call
        if place is _Place.READY or call is None or (self._is_light(value) and not is_result):
            return
        is_stored = not is_view(call) or (is_result and self._may_be_stored(value))
        if place is _Place.PROGRAM and is_stored and value.probe.dtype != torch.bool:
            yield value
        else:
            for each in call.inputs:
                yield from self.from_programs(each)

    def _may_be_stored(self, view: AtenTensor) -> bool:
        """Whether a tensor of its own would do as well as this view."""
        shared = any(each is not view and each.memory == view.memory for each in self._work.results)
        of_ready = any(place is _Place.READY and each.memory == view.memory for each, place in self.places.items())
        return is_dense(view.probe) and not shared and not of_ready


def _by_rows(values: Collection[AtenTensor], ready: Collection[AtenTensor]) -> dict[tuple[int, ...], list[AtenTensor]]:
    """One program makes the values that have the same rows. Under a statistic of groups, each group is a row."""

    def statistics_of(results: Collection[AtenTensor]) -> list[int]:
        calls = (call for call in calls_between(ready, results) if call.name in STATISTIC_CALLS)
        return [call.inputs[0].probe.shape[:-1].numel() for call in calls if not is_column_sum(call.result)]

    sharing_rows = defaultdict(list)
    for value in values:
        whole = value.call.inputs[0] if value.call is not None and is_column_sum(value) else value
        rows, width = whole.probe.shape[:-1], whole.probe.shape[-1:].numel()
        groups, remainder = divmod(max(statistics_of([value]) or statistics_of(values) or [0]), rows.numel())
        in_groups = groups > 1 and not remainder and not width % groups and whole is value
        is_weight = not rows and not statistics_of([value])
        sharing_rows[(*rows, groups) if in_groups and not is_weight else tuple(rows)].append(value)
    return sharing_rows


def _is_worthwhile(ready: Collection[AtenTensor], result: AtenTensor, least_calls: int) -> bool:
    calls = [call for call in calls_between(ready, [result]) if not is_view(call) and call.name != "full"]
    takes_statistic = any(call.name in STATISTIC_CALLS and not is_column_sum(call.result) for call in calls)
    return len(calls) >= least_calls or takes_statistic


def _checked(lowered: Lowered) -> Lowered:
    """Holds the program against the probes' results, in case this torch has other habits than spellings.py knows."""
    if lowered.unknown_order:
        return lowered  # it serves only batch-invariant calls
    program, count = lowered.program, len(lowered.program.inputs)
    matrices = [_matrix(lowered, view, slot) for view, slot in zip(lowered.views, program.slots, strict=False)]
    rows = torch.Size(lowered.rows).numel()
    results = evaluate(program, matrices[:count], lowered.constants, rows)
    if not all(
        same_bits(ours.to(theirs.dtype), theirs) for ours, theirs in zip(results, matrices[count:], strict=False)
    ):
        raise Declined(f"its steps do not give the bits that they gave in torch {torch.__version__}")
    return lowered


def _matrix(lowered: Lowered, view: View, slot: Slot) -> Tensor:
    probe, dims = view.value.probe.detach(), () if slot.shared else lowered.order
    row_strides: Sequence[int] = view.row_strides(probe.stride())
    sizes = [*(lowered.rows[dim] for dim in dims), slot.width]
    strides = [*(row_strides[dim] for dim in dims), probe.stride(-1) if probe.ndim else 0]
    return probe.as_strided(sizes, strides, probe.storage_offset() + view.offset(probe.stride())).reshape(
        -1, slot.width
    )
