"""A pass over a trace for a CPU: its matrix products run on our kernel, wherever that has been shown to equal torch."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..backends.cpu.product_check import ALIGNMENT, checked_product, dense_strides, is_readable
from ..backends.cpu.products import WIDTH_STEP, ProductKernel, product_loop
from ..debug import debug
from ..errors import Declined, NotNow, declining
from ..runtime.operands import matcher
from ..runtime.planner import allocator
from ..runtime.plans import FALLBACK
from ..trace.ir import Kind, Node, Trace, Value
from ..trace.operators import call_without_warning
from .flags import flags_for
from .policy import CALLS_BEFORE_A_CHECK, MIN_WEIGHT_SIZE

SERVED = "cpu"
MAX_KINDS = 4096  # of call, under one set of settings
PAUSE = 64  # calls that a product leaves to torch after its kernel has given up, since the cause may be in its weight

_CPU = torch.device("cpu")
_GAVE_UP = FALLBACK + "the kernel has given up, as it does on a subnormal number"


class _ProductPlan(NamedTuple):
    label: str
    kernel: ProductKernel | None = None
    allocate: Any = None
    matches: Callable[..., bool] = lambda *operands: False  # tells its operands faster than their kind does


_UNCHECKED = _ProductPlan(FALLBACK + "such a call had not come often enough")


class Known:
    """By kind of call, under one set of torch's settings."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, _ProductPlan] = {}
        self.unchecked_calls: Counter[Hashable] = Counter()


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
    is_product = len(node.args) == 3 if is_addmm else node.function is _compat.linear
    if not is_product or node.kwargs or node.kind is not Kind.KERNEL:
        return False
    shape = node.args[2].shape[::-1] if is_addmm else node.args[1].shape  # outputs and width
    return len(shape) == 2 and shape[0] * shape[1] >= MIN_WEIGHT_SIZE and shape[1] % WIDTH_STEP == 0


def _known_now() -> Known:
    """Runs once in each play."""
    return _known_under(*[read() for read in _settings()])


@lru_cache(maxsize=16)
def _known_under(*settings: Hashable) -> Known:
    return Known()


@cache
def _settings() -> list[Callable[[], Hashable]]:
    """A BLAS library has a number of threads of its own, which threadpoolctl can set apart from torch's."""
    libraries = ctypes.PyDLL(_compat.EXTENSION_FILE)
    own = [getattr(libraries, name, None) for name in ("MKL_Get_Max_Threads", "openblas_get_num_threads")]
    return [torch.get_num_threads, *filter(None, own), *flags_for((), _CPU)]


class LinearCall:
    """Stands for `F.linear(input, weight, bias)`, or for `torch.addmm(bias, input, weight)`."""

    __name__ = "linear"

    def __init__(self, is_addmm: bool, calls: Counter[str]) -> None:
        self._is_addmm, self.counters, self._calls, self._pause = is_addmm, [calls], calls, 0
        self._latest: tuple[Any, Any, _ProductPlan] = None, None, _UNCHECKED  # with its settings and addresses

    def __call__(self, known: Known, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        operands = (input, weight) if bias is None else (input, weight, bias)
        x, w, b = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        addresses = x % ALIGNMENT, w, b, not input.untyped_storage().nbytes()  # freeing a weight changes its address
        settings, latest_addresses, plan = self._latest
        if known is not settings or addresses != latest_addresses or not plan.matches(*operands):
            kind = self._is_addmm, *map(_layout, operands)
            plan = known.plans.get(kind) or self._new_plan(known, kind, input, weight, bias)
            self._latest = known, addresses, plan
        label, kernel, allocate, _ = plan
        if self._pause:
            self._pause, label = max(self._pause - 1, 0), _GAVE_UP
        elif kernel is not None:
            result: Tensor = allocate()
            if kernel.at(x, w, b, result.data_ptr()):
                self._calls[label] += 1
                return result
            self._pause, label = PAUSE, _GAVE_UP
        self._calls[label] += 1
        return self._by_torch(input, weight, bias)

    def _by_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._is_addmm:
            return call_without_warning(torch.addmm, (bias, input, weight), {})
        return call_without_warning(_compat.linear, (input, weight, bias), {})

    def _new_plan(self, known: Known, kind: Hashable, input: Tensor, weight: Tensor, bias: Any) -> _ProductPlan:
        if len(known.unchecked_calls) >= MAX_KINDS:
            known.unchecked_calls.clear()
            known.plans.clear()
        known.unchecked_calls[kind] += 1
        if known.unchecked_calls[kind] <= CALLS_BEFORE_A_CHECK:
            return _UNCHECKED
        matches = matcher([each for each in (input, weight, bias) if each is not None])
        weight = weight.T if self._is_addmm else weight
        try:
            with declining("it could not be checked"):
                kernel = checked_product(partial(self._on_probes, known), input, weight, bias)
            shape = (*input.shape[:-1], len(weight))
            plan = _ProductPlan(SERVED, kernel, allocator(shape, dense_strides(shape), input.dtype, _CPU))
            debug(f"the product {kind} sums as {', '.join(dict.fromkeys(order.name for order in kernel.orders))}")
        except NotNow:
            known.unchecked_calls[kind] = 0
            return _UNCHECKED
        except Declined as reason:
            plan = _ProductPlan(FALLBACK + str(reason))
        return known.plans.setdefault(kind, plan._replace(matches=matches))

    def _on_probes(self, known: Known, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        before = _known_now()
        result = self._by_torch(input, weight.T if self._is_addmm else weight, bias)
        if before is not known or _known_now() is not known:
            raise NotNow("another thread has changed a setting")
        return result


def _layout(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT, is_readable(tensor)
