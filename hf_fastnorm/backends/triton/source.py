"""Prints a program as a Triton kernel, over primitives.py and functions.py.

Values of width 1 are computed once. Each statistic is a pass over the row, and so are the stores of each width.
A pass computes all wider values that it needs afresh, from loads that mostly hit the cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...program.operations import STATISTICS
from ...program.program import HALF_DTYPES, Columns, Program, Store, dtype_name
from ..cuda.formulas import Formulas
from ..cuda.order import Order, ceil_power_of_two

# {0}, {1}, ... are a step's inputs, and {dtype} its dtype. A statistic's {0} is the outcome of its pass.
# A tuple has one form for each number of optional inputs. The other names are fields of `Formulas`.
EXPRESSIONS: dict[str, str | tuple[str, ...]] = {
    "cast": "{0}",
    "neg": "{0} * -1.0",  # Triton's minus subtracts from 0, which gives no -0
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "where": "tl.where({0} != 0, {1}, {2})",
    "quantise": "nearest_int8({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "rsqrt({0})",
    "reciprocal": "tl.div_rn(1.0, {0})",
    "exp": "libdevice.exp({0})",
    "erf": "erf({0}, {newer_erf})",
    "clamp_min": "at_least({0}, {1}, {clamp_keeps_zeros})",
    "clamp_max": "at_most({0}, {1}, {clamp_keeps_zeros})",
    "tanh": "libdevice.tanh({0})",
    "tanh_backward": "tanh_backward({0}, {1}, {dtype})",
    "sigmoid": "sigmoid({0})",
    "sigmoid_backward": "sigmoid_backward({0}, {1}, {dtype})",
    "silu": "silu({0})",
    "silu_backward": "silu_backward({0}, {1})",
    "gelu": "gelu({0}, {newer_erf})",
    "gelu_backward": "gelu_backward({0}, {1}, {newer_erf})",
    "gelu_tanh": "gelu_tanh({0})",
    "gelu_tanh_backward": "gelu_tanh_backward({0}, {1})",
    "leaky_relu": "tl.where({0} > 0, {0}, {0} * {1})",
    "leaky_relu_backward": "tl.where({1} > 0, {0}, {0} * {2})",
    "relu": "at_least({0}, 0.0, {clamp_keeps_zeros})",
    "threshold_backward": "tl.where({1} <= rounded({2}, {dtype}), 0.0, {0})",
    "hardtanh": "at_most(at_least({0}, {1}, {clamp_keeps_zeros}), {2}, {clamp_keeps_zeros})",
    "hardtanh_backward": "tl.where(({1} <= {2}) | ({1} >= {3}), 0.0, {0})",
    "sum": "{0}",
    "mean": "{0} * from_bits({factor})",
    "largest_magnitude": "{0}",
    "layer_mean": "{0}[0]",
    "layer_rstd": "rsqrt({0}[1] + {1})",
    "rms_rstd": "rsqrt({0} + {1})",
    "layer_norm": ("({0} - {1}) * {2}", "({0} - {1}) * {2} * {4}", "tl.fma(({0} - {1}) * {2}, {4}, {5})"),
    "rms_norm": ("{0} * {1}", "{0} * {1} * {3}"),
}
REQUIRED_INPUTS = {"layer_norm": 4, "rms_norm": 3}

# The primitive that makes each statistic's pass.
PASSES = {
    "sum": "row_sum",
    "mean": "row_sum",
    "largest_magnitude": "largest_magnitude",
    "layer_mean": "moments",
    "layer_rstd": "moments",
    "rms_rstd": "mean_square",
}

MAX_COLUMNS = 2048  # of a pass at a time

HEADER = f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from {__package__}.functions import *
from {__package__}.primitives import *"""


class TritonBlueprint(NamedTuple):
    """All that a kernel's source depends on."""

    program: Program
    orders: tuple[Order | None, ...]  # for each statistic, None if any order gives the same bits
    exact: bool
    in_place: bool
    formulas: Formulas

    @property
    def means(self) -> tuple[int, ...]:
        return tuple(index for index in self.program.statistics if self.program.steps[index].operation == "mean")

    def columns_at_a_time(self, width: int) -> int:
        # In place, no result may be stored before the whole row is loaded.
        return ceil_power_of_two(width if self.in_place else min(width, MAX_COLUMNS))


def source_of(blueprint: TritonBlueprint) -> str:
    """A module with `kernel(*slots, *constants, *factors of means, row_count, size1, size2, size3, ROWS, LEVELS)`."""
    return _TritonPrinter(blueprint).module()


class _TritonPrinter:
    def __init__(self, blueprint: TritonBlueprint) -> None:
        self.blueprint, self.program, self.steps = blueprint, blueprint.program, blueprint.program.steps
        self.functions: dict[int, list[str]] = {}  # those that give a statistic its input, by that step
        self.first_statistic_slot = len(self.program.inputs) + len(self.program.results)
        self.passes: set[str] = set()

    def module(self) -> str:
        slots = [f"slot{index}" for index in range(len(self.program.slots))]
        numbers = [  # these change from call to call, which must not compile the kernel again
            *(f"constant{index}" for index in range(self.program.constant_count)),
            *(f"factor{index}" for index in self.blueprint.means),
            *("row_count", "size1", "size2", "size3"),
        ]
        body = ["number, digits, exists = assign_rows(row_count, size1, size2, size3, ROWS, LEVELS)"]
        body += [f"rows{index} = locate(slot{index}, digits)" for index in range(self.first_statistic_slot)]
        for index, step in enumerate(self.steps):
            if step.width == 1:
                body += self.statistic(index) if step.operation in STATISTICS else [self.assignment(index)]
        kernel = [
            f"@triton.jit(do_not_specialize={numbers})",
            f"def kernel({', '.join([*slots, *numbers])}, ROWS: tl.constexpr, LEVELS: tl.constexpr):",
            *_indented(body + self.stores()),
        ]
        return "\n\n\n".join([HEADER, *map("\n".join, [*self.functions.values(), kernel])]) + "\n"

    def assignment(self, index: int, columns: str = "columns", live: str = "live") -> str:
        step = self.steps[index]
        if step.constant is not None:
            return f"v{index} = from_bits(constant{step.constant})"
        if step.columns is None:
            return f"v{index} = {self.expression(index, [f'v{each}' for each in step.inputs])}"
        if step.width == 1:
            return f"v{index} = load_one(rows{step.columns.slot}, {step.columns.first})"
        return f"v{index} = load(rows{step.columns.slot}, {_place(step.columns, columns)}, {live})"

    def expression(self, index: int, inputs: list[str]) -> str:
        step = self.steps[index]
        form, dtype = EXPRESSIONS[step.operation], f"tl.{dtype_name(step.dtype)}"
        if not isinstance(form, str):
            form = form[len(inputs) - REQUIRED_INPUTS[step.operation]]
        exact = form.format(*inputs, dtype=dtype, factor=f"factor{index}", **self.blueprint.formulas._asdict())
        if step.dtype == torch.bool:
            return f"truth({exact})"
        return f"rounded({exact}, {dtype})" if step.dtype in HALF_DTYPES else exact

    def needed(self, wanted: Iterable[int]) -> list[int]:
        """The steps that lead to the wanted ones, back to loads and values of width 1."""
        found = set(wanted)
        for index in reversed(range(len(self.steps))):
            if index in found and self.steps[index].width > 1:
                found.update(self.steps[index].inputs)
        return sorted(found)

    def wide_steps(self, wanted: Iterable[int]) -> list[int]:
        return [index for index in self.needed(wanted) if self.steps[index].width > 1]

    def statistic(self, index: int) -> list[str]:
        source, *others = self.steps[index].inputs
        primitive, width = PASSES[self.steps[index].operation], self.steps[source].width
        outcome, lines = f"{primitive}_of_v{source}", []
        if outcome not in self.passes:  # LayerNorm's two statistics share one
            self.passes.add(outcome)
            known = self.terms_function(source)
            order = self.blueprint.orders[self.program.statistics.index(index)]
            shape = ", ".join(map(str, order or [self.blueprint.columns_at_a_time(width)]))
            if primitive == "moments":
                shape += f", {self.blueprint.formulas.merges_by_delta}"
            number = "number" if self.blueprint.exact else "number * 0"  # batch-invariant: each row is like the first
            lines.append(f"{outcome} = {primitive}(find_v{source}, ({known},), {number}, {width}, {shape})")
        return [*lines, f"v{index} = {self.expression(index, [outcome, *(f'v{each}' for each in others)])}"]

    def terms_function(self, index: int) -> str:
        """Adds the function that computes a step for some columns. Returns what the kernel must hand it."""
        needed = {each: self.steps[each] for each in self.needed([index])}
        slots = sorted({step.columns.slot for step in needed.values() if step.columns and step.width > 1})
        narrow = [f"v{each}" for each, step in needed.items() if step.width == 1]
        known = ", ".join([*(f"rows{each}" for each in slots), *narrow])
        body = [*map(self.assignment, self.wide_steps([index])), f"return v{index}"]
        self.functions[index] = ["@triton.jit", f"def find_v{index}(columns, live, {known}):", *_indented(body)]
        return known

    def stores(self) -> list[str]:
        by_width: dict[int, list[Store]] = {1: []}
        for store in self.program.stores:
            by_width.setdefault(store.columns.count, []).append(store)

        lines, last = [], [f"store(rows{to.slot}, {to.first}, v{step}, exists)" for step, to in by_width.pop(1)]
        for slot, step in enumerate(self.program.statistics, self.first_statistic_slot):
            last.append(f"report(slot{slot}, digits, v{step}, exists)")
        for width, stores in by_width.items():
            count = self.blueprint.columns_at_a_time(width)
            values, writes = self.store_pass(stores, width, count)
            if self.blueprint.in_place:
                lines += ["first = 0", *values]
                last += writes
            else:  # several blocks may share a row
                lines.append(f"for first in range(tl.program_id(1) * {count}, {width}, tl.num_programs(1) * {count}):")
                lines += _indented(values + writes)
        barrier = ["tl.debug_barrier()  # one thread may store what another loads"] if self.blueprint.in_place else []
        return lines + barrier + last

    def store_pass(self, stores: list[Store], width: int, count: int) -> tuple[list[str], list[str]]:
        """For `count` columns from `first`: the lines that compute values, and those that store them."""
        columns, live, pairs, live_pairs = (f"{name}{width}" for name in ("columns", "live", "pairs", "live_pairs"))
        values, writes = [], []
        for index in self.wide_steps(store.step for store in stores):
            source = self.steps[index].columns
            if source and (both := self.pairs_around(source)):
                loaded = f"load_pairs(rows{both.slot}, {_place(both, pairs)}, {live_pairs})"
                values.append(f"v{index} = {loaded}[{source.first - both.first}]")
            else:
                values.append(self.assignment(index, columns, live))

        waiting = {to: step for step, to in stores}
        for to in sorted(waiting):
            partner = to._replace(first=to.first + 1)
            if to in waiting and to.stride == 2 and partner in waiting:
                place, steps = _place(to._replace(stride=1), pairs), f"v{waiting.pop(to)}, v{waiting.pop(partner)}"
                writes.append(f"store_pairs(rows{to.slot}, {place}, {steps}, {live_pairs} & exists)")
        for to, step in waiting.items():
            writes.append(f"store(rows{to.slot}, {_place(to, columns)}, v{step}, {live} & exists)")

        spans = [f"{columns}, {live} = span(first, {count}, {width})"]
        if any(pairs in line for line in values + writes):
            spans.append(f"{pairs}, {live_pairs} = span(2 * first, {2 * count}, {2 * width})")
        return spans + values, writes

    def pairs_around(self, columns: Columns) -> Columns | None:
        """For every other column: those with the ones between them, if the slot has them all."""
        both = Columns(columns.slot, columns.first // 2 * 2, 2 * columns.count)
        return both if columns.stride == 2 and both.end <= self.program.slots[columns.slot].width else None


def _place(columns: Columns, counter: str) -> str:
    scaled = counter if columns.stride == 1 else f"{columns.stride} * {counter}"
    return f"{columns.first} + {scaled}" if columns.first else scaled


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
