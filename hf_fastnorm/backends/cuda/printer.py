"""Prints a program as a CUDA kernel over the primitives of csrc/cuda. Step 5 of the program is `v5` in the kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ...program.program import Columns, Program, Store, dtype_name
from ..interface import VECTOR_BYTES
from .arguments import ArgumentLayout
from .coverage import column_sum_of
from .formulas import Formulas
from .order import Order
from .shapes import WARP, LaunchShape
from .stages import STATISTICS, Pass, Stage, needed, pass_of, stages_of

ENTRY_POINT = "fastnorm_program"
PAIRED = frozenset({"add", "sub", "mul"})  # 16-bit vectors have instructions of their own for these
HEADERS = {"row_sum": "row_sum", "row_spread": "moments", "mean_square": "moments"}


class Blueprint(NamedTuple):
    """All that a kernel's code depends on."""

    program: Program
    layout: ArgumentLayout
    shape: LaunchShape
    order: Order
    measured_width: int  # of the rows that are summed in that order
    exact: bool
    narrow_scalars: frozenset[tuple[int, torch.dtype]] = (
        frozenset()
    )  # steps, with a 16-bit dtype that holds them exactly
    formulas: Formulas = Formulas()


def source(blueprint: Blueprint) -> str:
    program = blueprint.program
    stages = stages_of(program, blueprint.shape.resident, blueprint.shape.early_weights)
    headers = {"operations", "tile"}
    headers.update(HEADERS.get(stage.closing.function, "quantise") for stage in stages if stage.closing)
    headers.update(
        {"quantise": "quantise", "column_sum": "chains"}.get(step.operation, "tile") for step in program.steps
    )

    body = _Body(blueprint).print(stages)
    if summed := column_sum_of(program):
        body = [
            f"Chain<{summed.columns.count}> chain;",
            "wait_for_previous_kernel();",
            *_block(
                f"chain.run(arguments, {summed.columns.slot}, [&](const Row& row, const Row& next) {{", body, "});"
            ),
        ]
    signature = (
        'extern "C" __global__ void __launch_bounds__(kBlockThreads, kLeastBlocks)\n'
        f"    {ENTRY_POINT}(const __grid_constant__ Arguments arguments) {{"
    )
    includes = [f'#include "{name}.cuh"' for name in sorted(headers)]
    return "\n".join([*_settings(blueprint), "", *includes, "", *_block(signature, body, "}"), ""])


def _settings(blueprint: Blueprint) -> list[str]:
    """The constants that the headers go by."""
    program, layout, shape, order = blueprint.program, blueprint.layout, blueprint.shape, blueprint.order
    shared = sum(slot.shared << index for index, slot in enumerate(program.slots))
    return [
        f"using Index = {'unsigned long long' if layout.far else 'unsigned'};",
        _constants("int", Jobs=layout.jobs, Levels=layout.levels, Slots=len(program.slots), SharedSlots=bin(shared)),
        _constants("int", Constants=program.constant_count, Vector=shape.vector, Threads=shape.threads),
        _constants(
            "int",
            RowsPerBlock=shape.rows_per_block,
            BlockThreads=shape.block[0] * shape.block[1],
            LeastBlocks=shape.least_blocks,
        ),
        _constants(
            "int",
            MeasuredWidth=blueprint.measured_width,
            Lanes=order.lanes,
            Groups=order.groups,
            LaneVector=order.lane_vector,
        ),
        _constants(
            "bool",
            Flat=bool(shape.flat_block),
            Resident=shape.resident,
            EarlyWeights=shape.early_weights,
            Exact=blueprint.exact,
            ClampKeepsZeros=blueprint.formulas.clamp_keeps_zeros,
            MergesByDelta=blueprint.formulas.merges_by_delta,
            ReadsColumnStrides=layout.reads_column_strides,
        ),
    ]


def _constants(kind: str, **values: int | str) -> str:
    return f"constexpr {kind} " + ", ".join(f"k{name} = {str(value).lower()}" for name, value in values.items()) + ";"


def _block(opening: str, lines: Iterable[str], closing: str) -> list[str]:
    return [opening, *(line and f"  {line}" for line in lines), closing]


def _format(dtype: torch.dtype) -> str:
    return "truth" if dtype == torch.bool else dtype_name(dtype)


def _several(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"several({', '.join(items)})"


class _Body:
    """The statements for one row."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._program, self._steps = blueprint, blueprint.program, blueprint.program.steps
        self._spans: dict[tuple[int, str], str] = {}  # by slot and declaration: the name
        self._held: set[int] = set()
        self._read: set[int] = set()  # held steps that this stage has read
        self._read_before: set[int] = set()  # and those that earlier stages have
        self._passes: dict[Pass, str] = {}
        self._awaited = ""  # the latest value that follows from a statistic
        self._quotients: set[int] = set()  # steps that `with_divisor` computes in the loop at hand

    def print(self, stages: Sequence[Stage]) -> list[str]:
        lines = [line for stage in stages for line in ("", *self._stage(stage, stage is stages[0]))]
        # Last, where they keep nothing waiting.
        first_slot = len(self._program.inputs + self._program.results)
        lines += [f"row.report({slot}, v{index});" for slot, index in enumerate(self._program.statistics, first_slot)]
        spans = [declaration.format(name) for (_, declaration), name in sorted(self._spans.items())]
        if column_sum_of(self._program):
            return [*spans, *lines]
        leaves = ["if (!row.exists) return;"] if self._blueprint.shape.flat_block else []
        return ["const Row row(arguments);", *leaves, *spans, "wait_for_previous_kernel();", *lines]

    def _stage(self, stage: Stage, is_first: bool) -> list[str]:
        loads = [index for index in stage.held if self._steps[index].columns]
        lines = [line for index in loads for line in self._hold(index)]
        lines += self._prefetches() if is_first else []
        lines += [f"const float v{index} = {self._scalar(index)};" for index in stage.scalars]
        self._awaited = f"v{stage.scalars[-1]}" if stage.scalars else self._awaited
        lines += [line for index in stage.held if index not in loads for line in self._hold(index)]
        lines += self._stores(stage.stores)
        if closing := stage.closing:
            name = self._passes[closing] = f"pass{len(self._passes)}"
            lines += self._loop(f"const auto {name} = {closing.function}(row, ", [closing.step], self._vector)
        self._read_before |= self._read
        return lines

    def _hold(self, index: int) -> list[str]:
        lines = self._loop(f"const auto held{index} = hold<{self._steps[index].width}>(row, ", [index], self._vector)
        self._held.add(index)
        return lines

    def _prefetches(self) -> list[str]:
        layout, shape = self._blueprint.layout, self._blueprint.shape
        later = shape.prefetch_rows and f"Row(arguments, {shape.prefetch_rows})"
        if column_sum_of(self._program) and shape.threads >= WARP:  # narrower rows gain nothing
            later = "next"
        return [
            f"{later}.prefetch<{slot.width * slot.dtype.itemsize}>({index});"
            for index, slot in enumerate(self._program.inputs)
            if later and not slot.shared and layout.alignments[index] == VECTOR_BYTES
        ]

    def _scalar(self, index: int) -> str:
        step = self._steps[index]
        if step.operation not in STATISTICS:
            return self._expression(index, "v{}".format)
        found = self._passes[pass_of(self._program, index)]
        return STATISTICS[step.operation][1].format(found, *(f"v{each}" for each in step.inputs[1:]))

    def _stores(self, stores: Sequence[Store]) -> list[str]:
        lines, singles = [], []
        by_width = defaultdict(list)
        for store in stores:
            if self._steps[store.step].operation == "column_sum":
                lines += self._loop("chain.add(row, ", self._steps[store.step].inputs, self._vector)
            elif store.columns.count == 1:
                singles.append(f"if (row.leads()) {self._span(store.columns, 0)}.store(v{store.step});")
            else:
                by_width[store.columns.count].append(store)
        lines += [line for width, group in by_width.items() for line in self._store_loop(width, group)]
        return lines + singles

    def _store_loop(self, width: int, stores: Sequence[Store]) -> list[str]:
        steps_by_columns = {columns: index for index, columns in stores}
        targets: dict[str, list[int]] = {}  # by span: its step, or the two that it interleaves
        for index, columns in sorted(stores, key=lambda store: store.columns):
            stride = self._stride_of_whole_moves(columns)
            if stride == 2 and columns._replace(first=columns.first ^ 1) not in steps_by_columns:
                stride = 0  # its neighbours are not ours to write
            targets.setdefault(self._span(columns, stride), []).append(index)

        def vectors(name: Callable[[int], str], _: Sequence[int]) -> str:
            parts = [[self._vector(name, [index]) for index in indices] for indices in targets.values()]
            return _several([each[0] if len(each) == 1 else f"interleave({', '.join(each)})" for each in parts])

        opening, stored = f"store<{width}>(row, {_several(list(targets))}, ", [store.step for store in stores]
        quotient = self._quantised_quotient(stored)
        if quotient is None:
            return self._loop(opening, stored, vectors)
        self._quotients = {quotient}
        loop = self._loop(opening, stored, vectors)
        self._quotients = set()
        dividend, divisor = self._steps[quotient].inputs
        largest = "".join(f", {name}" for each, name in self._passes.items() if each == self._largest_of(dividend))
        return _block(f"with_divisor(v{divisor}, [&](auto divide) {{", loop, f"}}{largest});")

    def _largest_of(self, index: int) -> Pass:
        return Pass(STATISTICS["largest_magnitude"][0].format(width=self._steps[index].width), index)

    def _quantised_quotient(self, stored: Sequence[int]) -> int | None:
        """A step that divides by a scale for the whole row, and is only ever quantised."""
        for index in needed(self._program, stored, self._held):
            step = self._steps[index]
            if (step.operation, step.dtype) == ("div", torch.float32) and self._steps[step.inputs[1]].width == 1:
                users = {each.operation for each in self._steps if index in each.inputs}
                if users == {"quantise"} and index not in stored and index not in self._held:
                    return index
        return None

    def _loop(
        self, opening: str, wanted: Sequence[int], result: Callable[[Callable[[int], str], Sequence[int]], str]
    ) -> list[str]:
        """A call whose last argument computes the `wanted` steps at one place, and returns `result` of them."""
        indices = needed(self._program, wanted, self._held)
        computed = [index for index in indices if index not in self._held]
        uses = [*wanted, *(each for index in computed for each in self._steps[index].inputs)]
        # What is merely fetched or merely returned needs no name.
        unnamed = {
            index
            for index in indices
            if uses.count(index) == 1 and (index in self._held or self._steps[index].columns or [index] == list(wanted))
        }

        def name(index: int) -> str:
            return self._expression(index, name) if index in unnamed else f"v{index}"

        lines = [f"const auto v{each} = {self._expression(each, name)};" for each in indices if each not in unnamed]
        lines.append(f"return {result(name, wanted)};")
        opening += "[&](Place at) {"
        return [f"{opening} {lines[0]} }});"] if len(lines) == 1 else _block(opening, lines, "});")

    def _vector(self, name: Callable[[int], str], indices: Sequence[int]) -> str:
        (index,) = indices
        step = self._steps[index]
        return name(index) if step.width > 1 else f"repeat<{_format(step.dtype)}>(v{index})"

    def _expression(self, index: int, name: Callable[[int], str]) -> str:
        step = self._steps[index]
        if index in self._held:
            self._read.add(index)
            return f"held{index}.after({self._awaited}, at)" if index in self._read_before else f"held{index}[at]"
        if step.constant is not None:
            return f"row.constant({step.constant})"
        if step.columns:
            return self._load(step.columns)
        if index in self._quotients:
            return f"divide({name(step.inputs[0])})"
        in_pairs = step.operation in PAIRED and step.width > 1
        inputs = (
            f"repeat<{_format(step.dtype)}>(v{each})"
            if in_pairs and (each, step.dtype) in self._blueprint.narrow_scalars
            else name(each)
            for each in step.inputs
        )
        return f"op::{step.operation}<{_format(step.dtype)}>({', '.join(inputs)})"

    def _load(self, columns: Columns) -> str:
        if columns.count == 1:
            return f"{self._span(columns, 0)}.load()"
        stride = self._stride_of_whole_moves(columns)
        loaded = f"{self._span(columns, stride)}.load(at)"
        return f"{('evens', 'odds')[columns.first % 2]}({loaded})" if stride == 2 else loaded

    def _stride_of_whole_moves(self, columns: Columns) -> int:
        """1 or 2 if the columns can move a vector at a time, alone or with their neighbours. Otherwise 0."""
        slot, stride = self._program.slots[columns.slot], columns.stride
        first = columns.first - columns.first % stride
        moved = stride * self._blueprint.shape.vector * slot.dtype.itemsize
        boundary = min(moved, VECTOR_BYTES)
        alignment = self._blueprint.layout.alignments[columns.slot]
        aligned = alignment >= boundary and first * slot.dtype.itemsize % boundary == 0
        return stride if stride <= 2 and moved >= 4 and aligned and first + stride * columns.count <= slot.width else 0

    def _span(self, columns: Columns, whole_stride: int) -> str:
        """Declares it, once, and gives its name."""
        slot, first, _, stride = columns
        element = _format(self._program.slots[slot].dtype)
        if whole_stride:
            kind, place = f"Span<{element}{', 2' * (stride == 2)}>", [first - first % stride]
        else:
            kind, place = f"Scattered<{element}>", [first, stride] if stride > 1 else [first]
        declaration = f"const {kind} {{}}({', '.join(map(str, ['row', slot, *(place if place != [0] else [])]))});"
        earlier = sum(each == slot for each, _ in self._spans)
        name = f"{'in' if slot < len(self._program.inputs) else 'out'}{slot}{f'_{earlier}' if earlier else ''}"
        return self._spans.setdefault((slot, declaration), name)
