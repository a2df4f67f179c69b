"""A pass over a trace for a CPU: its matrix products run on our kernel, wherever that has been shown to equal torch."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..backends.cpu.product_check import ALIGNMENT, checked_product, dense_strides
from ..backends.cpu.products import WIDTH_STEP, ProductKernel, product_loop
from ..debug import debug
from ..errors import Declined, declining
from ..runtime.planner import allocator
from ..trace.ir import Kind, Node, Trace, Value
from ..trace.operators import call_without_warning
from .flags import flags_for
from .policy import CALLS_BEFORE_A_CHECK, MIN_WEIGHT_SIZE

SERVED, BY_TORCH = "cpu", "left to torch: "
MAX_KINDS = 4096  # of call, under one set of settings
PAUSE = 64  # calls that a product leaves to torch after a subnormal number, which may be in its weight

_CPU = torch.device("cpu")
_RARE = BY_TORCH + "such a call had not come often enough"
_SUBNORMAL = BY_TORCH + "it has met a subnormal number"


class _ProductPlan(NamedTuple):
    label: str
    kernel: ProductKernel | None = None
    allocate: Any = None


Known = dict[Hashable, _ProductPlan | int]  # by kind of call. Until that is checked, how often it has come.


def with_our_products(trace: Trace, calls: Callable[[], Counter[str]]) -> Trace:
    """`calls` gives the counter for the report. It is asked only if there is a product to serve."""
    if not product_loop() or torch.is_autocast_enabled("cpu") or not any(map(_is_candidate, trace.nodes)):
        return trace
    known = Value()
    nodes = [Node(_known_now, (), {}, (), known, Kind.SIZE)]
    for node in trace.nodes:
        if _is_candidate(node):
            is_addmm = node.function is torch.addmm
            args = (known, *node.args[1:], node.args[0]) if is_addmm else (known, *node.args)
            node = node._replace(function=LinearCall(is_addmm, calls()), args=args, inputs=[known, *node.inputs])
        nodes.append(node)
    return Trace(trace.inputs, nodes, trace.result)


def _is_candidate(node: Node) -> bool:
    is_addmm = node.function is torch.addmm
    if not (is_addmm or node.function is _compat.linear) or node.kwargs or node.kind is not Kind.KERNEL:
        return False
    shape = node.args[-1 if is_addmm else 1].shape
    return (
        len(node.args) <= 3
        and len(shape) == 2
        and shape[0] * shape[1] >= MIN_WEIGHT_SIZE
        and shape[not is_addmm] % WIDTH_STEP == 0
    )


def _known_now() -> Known:
    """Runs once in each play."""
    return _known_under(*[read() for read in _settings()])


@lru_cache(maxsize=16)
def _known_under(*settings: Hashable) -> Known:
    return {}


@cache
def _settings() -> list[Callable[[], Hashable]]:
    """A BLAS library has a number of threads of its own, which threadpoolctl can set apart from torch's."""
    libraries = ctypes.PyDLL(_compat.EXTENSION_FILE)
    own = [getattr(libraries, name, None) for name in ("MKL_Get_Max_Threads", "openblas_get_num_threads")]
    return [torch.get_num_threads, *filter(None, own), *flags_for((), _CPU)]


def _addmm(input: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return torch.addmm(bias, input, weight.T)


class LinearCall:
    """Stands for `F.linear(input, weight, bias)`, or for `torch.addmm(bias, input, weight)`."""

    __name__ = "linear"

    def __init__(self, is_addmm: bool, calls: Counter[str]) -> None:
        self._is_addmm, self.counters, self._calls, self._pause = is_addmm, [calls], calls, 0

    def __call__(self, known: Known, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        at_input, at_weight, at_bias = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        kind = (
            *(self._is_addmm, input.dtype, input.shape, input.stride(), weight.shape, weight.stride()),
            *(at_input % ALIGNMENT, at_weight % ALIGNMENT, at_bias and (at_bias % ALIGNMENT, *_layout(bias))),
        )
        if not isinstance(plan := known.get(kind, 0), _ProductPlan):
            plan = self._count_or_check(known, kind, input, weight, bias)
        label = plan.label
        if self._pause:
            self._pause, label = max(self._pause - 1, 0), _SUBNORMAL
        elif plan.kernel is not None:
            result: Tensor = plan.allocate()
            if plan.kernel(at_input, at_weight, at_bias, result.data_ptr()):
                self._calls[label] += 1
                return result
            self._pause, label = PAUSE, _SUBNORMAL
        self._calls[label] += 1
        operation, args = (
            (torch.addmm, (bias, input, weight)) if self._is_addmm else (_compat.linear, (input, weight, bias))
        )
        return call_without_warning(operation, args, {})

    def _count_or_check(self, known: Known, kind: Hashable, input: Tensor, weight: Tensor, bias: Any) -> _ProductPlan:
        if len(known) >= MAX_KINDS:
            known.clear()
        if isinstance(count := known.get(kind, 0), int) and count < CALLS_BEFORE_A_CHECK:
            known[kind] = count + 1
            return _ProductPlan(_RARE)
        multiply, weight = (_addmm, weight.T) if self._is_addmm else (_compat.linear, weight)
        try:
            with declining("it could not be checked"):
                kernel = checked_product(multiply, input, weight, bias)
            shape = (*input.shape[:-1], len(weight))
            plan = _ProductPlan(SERVED, kernel, allocator(shape, dense_strides(shape), input.dtype, _CPU))
            debug(f"the product {kind} sums as {', '.join(dict.fromkeys(order.name for order in kernel.orders))}")
        except Declined as reason:
            plan = _ProductPlan(BY_TORCH + str(reason))
        known[kind] = plan
        return plan


def _layout(tensor: Any) -> tuple[Hashable, Hashable]:
    return tensor.shape, tensor.stride()
