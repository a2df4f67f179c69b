"""A region inside a trace: its nodes become one, which runs the region's kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from .._compat import len_torch_dispatch_stack
from ..runtime.inline_cache import NO_KEYWORDS, call_cached
from ..runtime.plans import Plans, follow
from ..runtime.region import Region
from ..trace.guard import Guard
from ..trace.ir import Kind, Node, Trace, inputs_of
from ..trace.proxies import is_tensor, referent_of
from ..trace.state import State
from .linear import LinearCall

_shared: WeakValueDictionary[Hashable, Plans] = WeakValueDictionary()  # among like layers


def fuse(tracer: State, region: Region, follow_code: Callable[[], Any]) -> Any:
    """Follows a region's code, and gives its result. Its nodes stay apart if a kernel could not stand for them."""
    start, effects, numbers, tracer.numbers = len(tracer.nodes), len(tracer.effects), tracer.numbers, {}
    try:
        result = follow_code()
    finally:
        tracer.numbers = numbers
    nodes, tensors = tracer.nodes[start:], result if type(result) is tuple else (result,)
    if len(tracer.effects) > effects or not all(map(is_tensor, tensors)):
        return result
    inputs, results = inputs_of(nodes), tuple(referent_of(tensor).value for tensor in tensors)
    made = {value for node in nodes for value in node.results}
    changed = {value.base or value for node in nodes for value in node.writes}
    is_pure = made.issuperset(changed) and all(node.kind is not Kind.HOST for node in nodes)
    if is_pure and len(made.intersection(results)) == len(results) and all(value.shape for value in inputs):
        returned: Any = results if type(result) is tuple else results[0]
        call = FusedCall(Trace(inputs, nodes, returned), region)
        tracer.nodes[start:] = [Node(call, tuple(inputs), {}, inputs, returned, Kind.KERNEL)]
        for value in results:
            assert value is not None
            value.base = None if value.base in made else value.base
    return result


class FusedCall:
    """Takes the region's tensors. The whole trace's guard covers all that the region's own would."""

    __name__ = "fused"

    def __init__(self, trace: Trace, region: Region) -> None:
        self.key, self._trace, self._calls = trace.key, trace, region.calls
        count, key = len(trace.inputs), (trace.key, region.options, region.wording)
        self._plans = _shared.get(key) or _shared.setdefault(
            key, Plans(Guard((), count, (), range(1, count + 1)), region.options, region.wording)
        )
        self._inline_cache = self._plans.inline_cache
        self.counters: list[Counter[str]] = [region.calls, *counters_in(trace.nodes)]

    def __call__(self, *operands: Tensor) -> Any:
        results = call_cached(self._inline_cache, self._calls, None, operands, NO_KEYWORDS)
        if results is NotImplemented:
            # No play runs under a mode, so this one is ours: the region around this one is being traced.
            if len_torch_dispatch_stack():
                return self._trace.function(*operands)
            plan = self._plans.known(operands) or self._plans.for_code(self._trace, operands)
            results = follow(plan, operands, self._calls)
        return self._trace.function(*operands) if results is None else results


def counters_in(nodes: Iterable[Node]) -> list[Counter[str]]:
    """Those of the regions and the products that these nodes run."""
    functions = [node.function for node in nodes]
    return [counter for each in functions if isinstance(each, FusedCall | LinearCall) for counter in each.counters]
