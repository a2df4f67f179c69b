"""Turns the calls of a decomposition into a program.

It follows the elements of each result back to the given values. Where the columns of a result come from different
places, as after a concatenation, they are split into pieces, and each piece gets steps and a store of its own.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import Declined
from . import moves
from .aten_calls import AtenTensor
from .operations import STATISTICS
from .probes import Scale, is_dense
from .program import FLOAT_DTYPES, Columns, Program, Slot, Step, Store, dtype_name
from .spellings import Input, Term, spell

MAX_PIECES = 32
MIXES_ROWS = "it moves values between rows, or from rows to columns"

Index = tuple[int, ...]  # one number for each dimension of a value


class View(NamedTuple):
    """Which elements of a value a slot stands for."""

    value: AtenTensor
    start: Index  # of the first row's first column
    steps: tuple[Index, ...]  # what is added to that along each dimension of the rows

    def row_strides(self, strides: Sequence[int]) -> list[int]:
        return [_dot(step, strides) for step in self.steps]

    def offset(self, strides: Sequence[int]) -> int:
        return _dot(self.start, strides)


class Lowered(NamedTuple):
    program: Program
    constants: tuple[float, ...]
    rows: tuple[int, ...]  # the sizes, in the decomposition
    order: tuple[int, ...]  # of those dimensions in memory, the outermost first
    views: tuple[View, ...]  # of the inputs, then of the results
    sums_given_memory: bool  # eager takes a statistic straight from a given tensor, whose address may pick its order
    unknown_order: str | None  # why eager sums a row in an order that no kernel knows, if it does


def lower(given: Collection[AtenTensor], results: Sequence[AtenTensor], rows: tuple[int, ...], scale: Scale) -> Lowered:
    """`rows` is each result's shape without its last dimension, or with that split into groups. Raises `Declined`."""
    try:
        return _Lowering(given, rows, scale).of(results)
    except _Split:
        raise Declined("it sums the columns of a concatenation") from None
    finally:
        moves.forget_tables()


def is_column_sum(value: AtenTensor) -> bool:
    """Whether it sums over all dimensions but the last."""
    if value.call is None or value.call.name != "sum" or not isinstance(dims := value.call.arguments.get("dim"), list):
        return False
    terms = value.call.inputs[0].probe
    return terms.ndim > 1 and sorted(dim % terms.ndim for dim in dims) == [*range(terms.ndim - 1)]


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(map(operator.mul, a, b))


class _Split(Exception):
    """The columns at hand do not all take the same way. Those with the same label may."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


def _progressions(columns: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts a sorted list into evenly spaced runs. Only neighbours and every second column make one."""
    while len(columns):
        gaps = np.diff(columns)
        uneven = np.flatnonzero((gaps != gaps[:1]) | (gaps > 2))
        count = uneven[0] + 1 if len(uneven) else len(columns)
        yield columns[:count]
        columns = columns[count:]


class _Lowering:
    """An array of `elements` has the shape (*rows, columns). It numbers a value's elements in row-major order."""

    def __init__(self, given: Collection[AtenTensor], rows: tuple[int, ...], scale: Scale) -> None:
        self.given, self.rows, self.scale = given, rows, scale
        self.steps: dict[Step, int] = {}
        self.widths: list[int] = []
        self.constants: dict[tuple[object, ...], tuple[int, float]] = {}
        self.inputs: dict[tuple[View, Slot], int] = {}
        self.required_orders: set[tuple[int, ...]] = set()
        self.sums_given_memory = self.in_parameter = False
        self.unknown_order: str | None = None
        self._followed: dict[tuple[AtenTensor, int, bool], tuple[np.ndarray, Term]] = {}

    def of(self, results: Sequence[AtenTensor]) -> Lowered:
        stores: list[tuple[Term, int, int, int, int]] = []
        slots, views = [], []
        for number, value in enumerate(results):
            if value.call is not None and is_column_sum(value):
                terms, width = value.call.inputs[0], value.probe.numel()
                elements = np.arange(terms.probe.numel()).reshape(*self.rows, width)
                self.required_orders.add(self.order_of(terms, elements))
                stores.append(
                    (self.write("column_sum", torch.float32, [self.follow(terms, elements)]), number, 0, width, 1)
                )
                slots.append(Slot(torch.float32, width, shared=True))
                views.append(self._view(value, elements % width)[0])
            else:
                elements = np.arange(value.probe.numel()).reshape(*self.rows, -1)
                stores += [(term, number, *piece) for term, piece in self._pieces(value, elements)]
                slots.append(Slot(value.probe.dtype, elements.shape[-1]))
                views.append(self._view(value, elements)[0])
        if len(self.required_orders) > 1:
            raise Declined("its sums take the rows in different orders")
        # Where no sum fixes the order, the first result is written from start to end.
        order = next(iter(self.required_orders), self._order(views[0].row_strides(results[0].probe.stride())))
        return self._finished(stores, slots, views, order)

    def _pieces(self, value: AtenTensor, elements: np.ndarray) -> Iterator[tuple[Term, tuple[int, int, int]]]:
        """Each with its first column, count and stride."""
        waiting = [np.arange(elements.shape[-1])]
        for _ in range(2 * MAX_PIECES):
            columns = waiting.pop(0)
            try:
                term = self.follow(value, elements if len(columns) == elements.shape[-1] else elements[..., columns])
            except _Split as split:
                parts = (columns[split.labels == label] for label in np.unique(split.labels))
                waiting[:0] = sorted((run for part in parts for run in _progressions(part)), key=lambda run: run[0])
            else:
                yield term, (int(columns[0]), len(columns), int(columns[1] - columns[0]) if len(columns) > 1 else 1)
            if not waiting:
                return
        raise Declined(f"it puts its result together from more than {MAX_PIECES} pieces")

    def follow(self, value: AtenTensor, elements: np.ndarray) -> Term:
        """The step that computes these elements."""
        key = (value, id(elements), self.in_parameter)
        if key not in self._followed:
            self._followed[key] = (
                elements,
                self._follow(value, elements),
            )  # holds the array, so that its id stays its own
        return self._followed[key][1]

    def _follow(self, value: AtenTensor, elements: np.ndarray) -> Term:
        if value in self.given or value.call is None:
            return self._load(value, elements)
        if not moves.is_move(value.call):
            return spell(value, _CallWriter(self, value, elements))
        which, found = moves.sources(value, elements)
        if which.ndim:
            labels = which[(0,) * len(self.rows)]
            if (which != labels).any():
                raise Declined(MIXES_ROWS)
            if (labels != labels[0]).any():
                raise _Split(labels)
            which = labels[0]
        if which == moves.ZERO:
            return self.write("cast", value.probe.dtype, [self.constant(("zero",), 0.0)])
        term = self.follow(value.call.inputs[int(which)], found)
        return term if term.dtype == value.probe.dtype else self.write("cast", value.probe.dtype, [term])

    def _load(self, value: AtenTensor, elements: np.ndarray) -> Term:
        if value.probe.dtype not in (*FLOAT_DTYPES, torch.int32):
            raise Declined(
                f"there are no kernels for {dtype_name(value.probe.dtype)}, only float32, float16 and bfloat16"
            )
        gaps = np.diff(elements[(0,) * len(self.rows)])
        if len(uneven := np.flatnonzero(gaps != gaps[:1])):
            places = np.arange(elements.shape[-1])
            raise _Split(places % 2 if uneven[0] == 1 and len(uneven) > 1 else places > uneven[0])
        view, first, stride = self._view(value, elements)
        count = elements.shape[-1] if stride else 1
        # Groups of columns count as rows. A slot is then as wide as a group.
        width = min([step[-1] for step in view.steps if step and step[-1]], default=value.probe.shape[-1:].numel())
        if first + (count - 1) * stride >= width:
            raise Declined(MIXES_ROWS)
        shared = value.probe.ndim <= 1 and not any(map(any, view.steps)) and (bool(self.rows) or self.in_parameter)
        slot = self.inputs.setdefault((view, Slot(value.probe.dtype, width, shared)), len(self.inputs))
        return self._add(Step("load", (), value.probe.dtype, count, Columns(slot, first, count, stride or 1)))

    def _view(self, value: AtenTensor, elements: np.ndarray) -> tuple[View, int, int]:
        """With the first column and the columns' stride. Raises unless it holds for rows of any size."""
        shape, origin = tuple(value.probe.shape), (0,) * elements.ndim
        base = int(elements[origin])
        slopes = [
            int(elements[(*origin[:dim], 1, *origin[dim + 1 :])]) - base if size > 1 else 0
            for dim, size in enumerate(elements.shape)
        ]
        grids = np.ogrid[tuple(slice(size) for size in elements.shape)]
        if min(slopes) < 0 or (elements != sum((s * grid for s, grid in zip(slopes, grids, strict=True)), base)).any():
            raise Declined(MIXES_ROWS)

        start, *steps, across = (tuple(map(int, np.unravel_index(each, shape))) for each in (base, *slopes))
        for dim, size in enumerate(shape):
            moving = [
                (step[dim], count) for step, count in zip((*steps, across), elements.shape, strict=True) if step[dim]
            ]
            overflows = start[dim] + sum(step * (count - 1) for step, count in moving) >= size
            # A dimension that is larger in the real tensor must be walked from end to end, by one of the rows'.
            scaled = self.scale.is_scaled(size) or any(self.scale.is_scaled(count) for _, count in moving)
            if (
                overflows
                or (scaled and (moving != [(1, size)] or across[dim]))
                or (across[dim] and dim + 1 < len(shape))
            ):
                raise Declined(MIXES_ROWS)
        if not shape:
            return View(value, (), tuple(steps)), 0, 0
        return View(value, (*start[:-1], 0), tuple(steps)), start[-1], across[-1]

    def order_of(self, value: AtenTensor, elements: np.ndarray) -> tuple[int, ...]:
        return self._order(self._view(value, elements)[0].row_strides(value.probe.stride()))

    def _order(self, strides: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted((dim for dim, size in enumerate(self.rows) if size > 1), key=lambda dim: -strides[dim]))

    def constant(self, source: tuple[object, ...], number: float) -> Term:
        """Constants go by where they stand in the code, so that a program does not depend on their values."""
        index, _ = self.constants.setdefault(source, (len(self.constants), number))
        return self._add(Step("constant", (), torch.float32, 1, constant=index))

    def write(self, operation: str, dtype: torch.dtype, inputs: Sequence[Term]) -> Term:
        width = 1 if operation in STATISTICS else max(self.widths[each.step] for each in inputs)
        return self._add(Step(operation, tuple(each.step for each in inputs), dtype, width))

    def _add(self, step: Step) -> Term:
        if step not in self.steps:
            self.steps[step] = len(self.steps)
            self.widths.append(step.width)
        return Term(self.steps[step], step.dtype)

    def _finished(
        self,
        stores: list[tuple[Term, int, int, int, int]],
        slots: list[Slot],
        views: list[View],
        order: tuple[int, ...],
    ) -> Lowered:
        """Keeps the steps that a store needs, as a piece that had to be split leaves others behind."""
        written, sources, numbers = [*self.steps], [*self.inputs], [number for _, number in self.constants.values()]
        steps: list[Step] = []
        renumbered: dict[int, int] = {}
        inputs: dict[tuple[View, Slot], int] = {}
        constants: list[float] = []

        def keep(index: int) -> int:
            if index not in renumbered:
                step = written[index]._replace(inputs=tuple(map(keep, written[index].inputs)))
                if step.columns is not None:
                    slot = inputs.setdefault(sources[step.columns.slot], len(inputs))
                    step = step._replace(columns=step.columns._replace(slot=slot))
                elif step.constant is not None:
                    constants.append(numbers[step.constant])
                    step = step._replace(constant=len(constants) - 1)
                renumbered[index] = len(steps)
                steps.append(step)
            return renumbered[index]

        kept = [keep(term.step) for term, *_ in stores]
        if not inputs:
            raise Declined("its result does not depend on its input")
        final = [
            Store(step, Columns(len(inputs) + number, *piece))
            for step, (_, number, *piece) in zip(kept, stores, strict=True)
        ]
        program = Program(tuple(slot for _, slot in inputs), tuple(slots), tuple(steps), tuple(final))
        all_views = (*(view for view, _ in inputs), *views)
        return Lowered(
            program, tuple(constants), self.rows, order, all_views, self.sums_given_memory, self.unknown_order
        )


class _CallWriter:
    """The `Writer` of spellings.py, for some elements of one value."""

    def __init__(self, lowering: _Lowering, value: AtenTensor, elements: np.ndarray) -> None:
        self._lowering, self._value, self._elements = lowering, value, elements

    def write(self, operation: str, dtype: torch.dtype, *inputs: Input) -> Term:
        def term(place: int, given: Input) -> Term:
            if isinstance(given, Term):
                return given
            is_eps = operation.startswith(("layer_", "rms_"))  # one constant for all the steps of torch's norm
            return self._lowering.constant((self._value.call, *(() if is_eps else (operation, place))), given)

        return self._lowering.write(operation, dtype, [term(place, each) for place, each in enumerate(inputs)])

    def elements(self, value: AtenTensor) -> Term:
        return self._lowering.follow(value, moves.broadcast(value, self._value.probe.shape, self._elements))

    def rows(self, value: AtenTensor, ordered: bool) -> Term:
        lowering, width = self._lowering, value.probe.shape[-1]
        row_count = value.probe.numel() // width
        is_statistic = self._value.probe.numel() == row_count
        numbers = self._elements if is_statistic else self._elements // width
        first = numbers[..., :1]
        if (numbers != first).any() or not np.array_equal(np.sort(first, axis=None), np.arange(row_count)):
            raise Declined("its statistics are not taken of the rows that they apply to")
        whole = first * width + np.arange(width)
        if not is_statistic and not np.array_equal(whole, self._elements):
            raise Declined("it takes apart the result of torch's own norm")

        if any(value.memory == each.memory for each in lowering.given) or not ordered:
            lowering.sums_given_memory |= not value.probe.is_cpu and self._value.call.name != "amax"  # type: ignore[union-attr]
        if ordered:
            lowering.unknown_order = lowering.unknown_order or _why_order_is_unknown(value.probe)
        if ordered and width % 4 and not value.probe.is_cpu:  # where such a row starts picks its order
            lowering.required_orders.add(lowering.order_of(value, whole))
        try:
            term = lowering.follow(value, whole if is_statistic else self._elements)
        except _Split:
            raise Declined("it takes a statistic of a concatenation") from None
        if lowering.widths[term.step] != width:
            raise Declined("it takes a statistic of a repeated value")
        return term

    def parameter(self, value: AtenTensor) -> Term:
        lowering = self._lowering
        lowering.in_parameter = True
        try:
            return lowering.follow(value, self._elements % value.probe.numel())
        except _Split:
            raise Declined("its weight is a concatenation") from None
        finally:
            lowering.in_parameter = False


def _why_order_is_unknown(terms: torch.Tensor) -> str | None:
    if terms.shape[-1] > 1 and terms.stride(-1) != 1:
        what = "is not the innermost in memory" if is_dense(terms) else "has gaps, or is not the innermost in memory"
        return f"the normalised dimension {what}: call .contiguous() first"
    if any(size > 1 and not stride for size, stride in zip(terms.shape, terms.stride(), strict=True)):
        return "the input is an expanded view: call .contiguous() first"
    return None
