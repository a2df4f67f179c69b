"""Turns a task and example tensors into a function that allocates the results and launches one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..recipe import FLOAT_DTYPES, Recipe
from . import layout, native, selection
from .errors import Declined
from .isolation import isolated
from .variant import PARAMETERS, ROW_SCALARS, Launch, Variant, dtype_name

# Runs what the kernel replaces on the named inputs, to show how it lays out its results.
Stock = Callable[..., Mapping[str, Tensor]]


class Task(NamedTuple):
    recipe: Recipe
    eps: float
    inputs: tuple[str, ...]  # operand names, as in variant.py
    results: tuple[str, ...]  # allocated by the plan
    targets: tuple[str, ...] = ()  # results that go into the caller's tensors, which follow the inputs
    scale: float = 1.0
    backend: str = "auto"
    exact: bool = True

    def evaluate(self, **inputs: Tensor) -> dict[str, Tensor]:
        """All results in plain PyTorch."""
        if "grad" in inputs:
            return reference.rms_backward(self.recipe, **inputs)
        results = reference.evaluate(self.recipe, self.eps, self.scale, **inputs)
        if "rstd" in self.results:
            results.update(reference.operator_statistics(self.recipe, results["sum"], self.eps))
        return results

    def shaped_results(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Empty tensors like the results, for fake inputs."""
        evaluated = self.evaluate(**inputs)
        return [torch.empty_like(evaluated[name]) for name in self.results]


class Plan(NamedTuple):
    backend: str
    # Gives the task's results, or None, having run nothing, if a tensor is not aligned as the examples were.
    run: Callable[[Sequence[Tensor]], list[Tensor] | None]
    aligned: bool


def make_plan(task: Task, tensors: Sequence[Tensor], stock: Stock | None = None, chains: int = 0) -> Plan:
    """Raises `Declined` if no kernel gives exactly the reference's results for tensors like these."""
    given = dict(zip(task.inputs + task.targets, tensors, strict=True))
    inputs = {name: given[name] for name in task.inputs}
    x = inputs["x"]
    _require_supported(task, given)

    shapes = {name: (*x.shape[:-1], 1) if name in ROW_SCALARS else tuple(x.shape) for name in task.results}
    if chains:
        shapes["partial_sums"] = (chains, x.shape[-1])
    strides = {name: layout.contiguous_strides(shape) for name, shape in shapes.items()}
    leading_strides = layout.contiguous_strides(x.shape)
    streams = [tensor for name, tensor in inputs.items() if name not in ROW_SCALARS | PARAMETERS]
    if not all(map(layout.is_row_major, streams)):
        examples = _examples(task, inputs, stock)
        strides.update(
            {name: examples[name].stride() for name in task.results if name in examples.keys() - ROW_SCALARS}
        )
        leading = inputs["grad"] if "grad" in inputs else examples["sum"]
        leading_strides = leading.stride()
        if task.exact and task.recipe.kind not in ("layer", "none"):
            _require_row_sums(task.recipe, leading, streams)

    dtypes = {**{name: tensor.dtype for name, tensor in given.items()}, **_result_dtypes(task, inputs)}
    operands = {name: layout.operand_in(x.shape, t.dtype, t.shape, t.stride()) for name, t in given.items()}
    for name in task.results:
        by_row = slice(-1 if name == "partial_sums" else 0, None)  # the kernel finds a chain's row by itself
        operands[name] = layout.operand_in(x.shape, dtypes[name], shapes[name][by_row], strides[name][by_row])
    geometry = layout.geometry_of(x.shape, operands, leading_strides, task.recipe.group_width)._replace(chains=chains)

    on_boundaries = all(t.data_ptr() % layout.VECTOR_BYTES == 0 for name, t in given.items() if name not in ROW_SCALARS)
    aligned = geometry.has_aligned_rows() and on_boundaries
    if task.exact:
        _require_modelled_order(task.recipe, x.device, geometry, aligned, on_boundaries)

    # Kernels look for the optional results at run time, so those make no new variant.
    optional = {"sum", "variance_grad", "mean", "rstd", "found_scale", "variance"}
    specialised = tuple(sorted((name, dtype) for name, dtype in dtypes.items() if name not in optional))
    recipe = task.recipe._replace(group_width=None)  # to a kernel, groups are just more rows
    variant = Variant(
        recipe, specialised, geometry.width, aligned, task.exact, bool(task.targets), aligned and geometry.is_dense()
    )
    backend, kernel = selection.checked_kernel(variant, geometry.rows, x.device, task.backend)
    launch = kernel.bind(geometry, task.eps, task.scale)

    allocators = tuple(_allocator(shapes[name], strides[name], dtypes[name], x.device) for name in task.results)
    run = native.extension.allocate_and_launch if native.extension else _allocate_and_launch
    return Plan(backend, partial(run, allocators, launch), aligned or x.device.type == "cpu")


def _allocate_and_launch(
    allocators: Sequence[Callable[[], Tensor]], launch: Launch, tensors: Sequence[Tensor]
) -> list[Tensor] | None:
    results = [allocate() for allocate in allocators]
    return results if launch(*tensors, *results) else None


def _allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    # Inductor's allocators skip the dispatcher, but know only the current device.
    direct: Any = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if direct is not None and (device.type == "cpu" or torch.accelerator.device_count() == 1):
        return partial(direct, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def _result_dtypes(task: Task, inputs: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    dtypes = {name: tensor.dtype for name, tensor in inputs.items()}
    steps = task.recipe.precisions(dtypes["x"], dtypes.get("residual"), dtypes.get("weight"))
    full_rows = {"output": steps.output, "sum": steps.sum, "products": steps.product, "partial_sums": torch.float32}
    return {name: torch.float32 if name in ROW_SCALARS else full_rows.get(name, dtypes["x"]) for name in task.results}


def _examples(task: Task, inputs: Mapping[str, Tensor], stock: Stock | None) -> Mapping[str, Tensor]:
    """Eager's rules for the strides of results are intricate, so for unusual inputs it is asked."""
    with isolated(inputs["x"].device, keep_autocast=stock is not None):
        try:
            return (stock or task.evaluate)(**inputs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise Declined("the original code rejects this input") from error


def _require_supported(task: Task, given: Mapping[str, Tensor]) -> None:
    x = given["x"]
    if x.ndim == 0 or x.numel() == 0:
        raise Declined("the input has no rows")
    for name, tensor in given.items():
        dequantised = name == "x" and task.recipe.add == "scaled_input" and tensor.dtype == torch.int32
        if tensor.dtype not in (*FLOAT_DTYPES, task.recipe.quantised) and not dequantised:
            raise Declined(f"there are no kernels for {dtype_name(tensor.dtype)}, only float32, float16 and bfloat16")
        if tensor.device != x.device:
            raise Declined(f"the {name} is on {tensor.device} and the input on {x.device}")
        if name in PARAMETERS:
            fits = tensor.ndim > 0 and tensor.shape == x.shape[x.ndim - tensor.ndim :]
        else:
            fits = name in ROW_SCALARS or tensor.shape == x.shape
        if not fits:
            raise Declined(f"the {name} has another shape than the input")

    if task.recipe.is_torch_operator and "bias" in given and "weight" not in given:
        raise Declined("there is a bias but no weight")
    if task.recipe.is_torch_operator and task.recipe.rounding == "native":
        stream = task.recipe.precisions(x.dtype, given["residual"].dtype if "residual" in given else None, None).sum
        parameters = {given[name].dtype for name in PARAMETERS if name in given}
        if not (parameters <= {stream} or (parameters == {torch.float32} and x.device.type == "cpu")):
            raise Declined("torch's operator does not take this mix of input and weight dtypes")


def _require_row_sums(recipe: Recipe, leading: Tensor, streams: Sequence[Tensor]) -> None:
    """Eager sums along rows, in the order that the kernels know, only if rows are innermost in memory."""
    if recipe.kind == "torch_rms" and leading.is_cuda:
        return  # it copies such input first
    if not all(
        layout.has_innermost_rows(tensor) or (tensor is leading and len(streams) > 1 and not any(tensor.stride()))
        for tensor in streams
    ):
        raise Declined("the normalised dimension is not the innermost in memory: call .contiguous() first")
    repeats_rows = any(size > 1 and stride == 0 for size, stride in zip(leading.shape, leading.stride(), strict=True))
    if repeats_rows and (recipe.kind == "centered" or (leading.is_cuda and leading.shape[-1] % 4)):
        raise Declined("the input is an expanded view: call .contiguous() first")


def _require_modelled_order(
    recipe: Recipe, device: torch.device, geometry: layout.Geometry, aligned: bool, on_boundaries: bool
) -> None:
    """Where eager reads the caller's own memory rather than a result of its own, the address picks its order."""
    on_gpu, quads = device.type != "cpu", geometry.width % 4 == 0
    if recipe.is_torch_operator and on_gpu and quads and not on_boundaries:
        raise Declined("a tensor does not start on a 16-byte boundary: call .clone() on it first")
    if recipe.kind == "centered" and geometry.operands["x"].strides[-1] != 1:
        raise Declined("the input's last dimension has gaps: call .contiguous() first")
    if recipe.kind == "centered" and on_gpu and geometry.width >= 128 and not (aligned and quads):
        raise Declined("on a GPU this recipe needs aligned rows whose width is a multiple of 4")
