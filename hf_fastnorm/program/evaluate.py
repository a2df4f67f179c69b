"""Runs a program in plain PyTorch, step by step. Every kernel is held to this."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .operations import ARITHMETIC, FUNCTIONS, NORMS, STATISTICS, column_sum, quantise
from .program import Program, Step


def evaluate(program: Program, inputs: Sequence[Tensor], constants: Sequence[float], rows: int) -> list[Tensor]:
    """The results, and after them the statistics. Every tensor is a matrix of `rows` rows, or of one if shared."""
    device = inputs[0].device
    values: list[Tensor | float] = []
    for step in program.steps:
        if step.columns is not None:
            values.append(inputs[step.columns.slot][:, step.columns.slice].clone(memory_format=torch.contiguous_format))
        elif step.constant is not None:
            values.append(constants[step.constant])
        else:
            values.append(_apply(step, [values[each] for each in step.inputs], rows, device).to(step.dtype))

    results = [
        torch.empty(1 if slot.shared else rows, slot.width, dtype=slot.dtype, device=device) for slot in program.results
    ]
    for index, columns in program.stores:
        results[columns.slot - len(inputs)][:, columns.slice] = values[index]
    return [*results, *(torch.as_tensor(values[index]) for index in program.statistics)]


def _apply(step: Step, inputs: list[Tensor | float], rows: int, device: torch.device) -> Tensor:
    def wide(value: Tensor | float) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float32, device=device)

    name, first = step.operation, inputs[0]
    if name in ARITHMETIC:
        return ARITHMETIC[name](*map(wide, inputs))
    if name in FUNCTIONS:
        # Not by torch's function, whose first call imports SymPy.
        shape = np.broadcast_shapes(*(each.shape for each in inputs if isinstance(each, Tensor)))
        spread = (
            each.to(step.dtype).expand(shape).contiguous() if isinstance(each, Tensor) else each for each in inputs
        )
        return FUNCTIONS[name](*spread)
    if name == "quantise":
        return quantise(wide(first), step.dtype)
    assert isinstance(first, Tensor)
    whole = first.expand(rows, -1).contiguous()  # the order of a sum depends on the number of rows
    return column_sum(whole) if name == "column_sum" else (STATISTICS | NORMS)[name](whole, *inputs[1:])
