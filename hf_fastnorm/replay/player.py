"""A module's trace, made ready to play."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import get_current_function_mode_stack
from ..debug import debug
from ..errors import Declined, describe, raise_if_foreign
from ..isolation import beside_captures
from ..runtime.operands import matcher, why_not_plain
from ..trace.guard import Guard
from ..trace.ir import CheckFailed, Kind, Trace
from ..trace.proxies import is_tensor, referent_of
from ..trace.state import TENSORS, Restart
from ..trace.tracer import Refused, Tracer
from .counting import Counts, Increase, uncounted
from .cuda.memory import with_room_to_repeat
from .cuda.segments import Segmented
from .flags import flags_for
from .fusing import counters_in
from .policy import MAX_COPIED_BYTES, MAX_TRACES

TOO_LITTLE = "it does too little for a replay to gain"
REPLAYED = "replayed"
GRAPH_DEVICE = "cuda"
_AUTOCAST = (torch.is_autocast_enabled, torch.get_autocast_dtype)


class Call(NamedTuple):
    """A call of a module, as a guard takes it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]  # the module first
    kwargs: dict[str, Any]


class ReplayTracer(Tracer):
    def __init__(self, call: Call, device: torch.device, changing: set[Hashable]) -> None:
        super().__init__(call.args, call.kwargs, partial(_example_for, TENSORS in changing), device)
        self.max_copied_bytes, self.changing = MAX_COPIED_BYTES[device.type], changing
        self.inner: list[Counts] = []  # of each module that the code has called
        self.increases: list[Increase] = []  # what else a real call would have counted

    def optimised(self, trace: Trace) -> Trace:
        """What is to be played in the place of the finished trace."""
        return trace

    def finish(self) -> None:
        """Guards the state of torch's that the trace, or a graph of it, goes by."""
        assert self.device is not None
        questions: list[Callable[[], Any]] = [partial(ask, self.device.type) for ask in _AUTOCAST]
        if self.device.type == "cuda":
            names = {name for verdict in self.verdicts.values() for name in verdict.operators}
            questions += [torch.is_autocast_cache_enabled, *flags_for(names, self.device)]
        for question in (*questions, _default_devices, torch.get_default_dtype):
            self.recorder.pin_answer(question)
        if sum(node.kind in (Kind.KERNEL, Kind.HOST) for node in self.nodes) < 2:
            self.refuse(TOO_LITTLE)


def _example_for(may_be_written: bool, tensor: Tensor) -> Tensor:
    if reason := why_not_plain(tensor):
        raise Declined(reason)
    if not may_be_written or isinstance(tensor, torch.nn.Parameter):
        return tensor.detach()
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _default_devices() -> tuple[torch.device, ...]:
    return tuple(mode.device for mode in get_current_function_mode_stack())


class Entry:
    """A guard, and what a replayer does for the calls for which that holds."""

    def __init__(self, guard: Guard, call: Call, modules: int) -> None:
        self.guard, self.modules = guard, modules  # how many calls of modules the tracer followed
        self.fetch = guard.remembering(tuple(range(2, 1 + len(call.args) + len(call.kwargs))))


class Refusal(Entry):
    def __init__(self, guard: Guard, call: Call, reason: str, modules: int = 0) -> None:
        super().__init__(guard, call, modules)
        self.reason, self._kinds = reason, _kinds(guard.operands(*call) or ())

    def covers(self, call: Call) -> bool:
        return (inputs := self.fetch(*call)) is not None and _kinds(inputs) == self._kinds


def _kinds(inputs: tuple[Any, ...]) -> list[Hashable]:
    """What a guard does not say of the first tensors and the last, which are the likeliest causes of a refusal."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    return [
        (tensor.dtype, tensor.device, tensor.ndim, tensor.layout) if type(tensor) in (Tensor, torch.nn.Parameter) else 0
        for tensor in (*tensors[:4], *tensors[-1:])
    ]


class Player(Entry):
    """It holds no module and no tensor. Raises `Refused`."""

    def __init__(self, call: Call, tracer: ReplayTracer, counts: Counts) -> None:
        trace, guard, _ = tracer.run(*call)
        trace = tracer.optimised(trace)
        super().__init__(guard, call, tracer.module_calls)
        debug(f"traced {type(call.args[0]).__name__}", trace, "under the guard", guard)
        inputs = guard.operands(*call)
        if inputs is None:
            raise Refused("what its code reads changes at every call", guard)

        tensors = {value: tracer.inputs[value] for value in trace.inputs if value.shape is not None}
        # What the module holds keeps its shape and its address from call to call, unless the call itself replaces it.
        weights = {value for value, source in tensors.items() if not (source.is_argument or source in tracer.replaced)}
        self._count, self._kernels = len(tensors), max(tracer.kernels, 1)
        any_size = {place for place, value in enumerate(tensors) if value not in weights}
        self._matches = matcher(inputs[: self._count], any_size)
        self._counters = counters_in(trace.nodes)
        self.segmented = None
        if tracer.device is not None and tracer.device.type == GRAPH_DEVICE:
            self.segmented = Segmented(trace, tracer.device, weights, _grows(tracer), counts)
        self._function = self.segmented or trace.function
        self.inner = [*{id(each): each for each in (counts, *tracer.inner)}.values()]
        self.tally = counts.tally([*((each.calls, REPLAYED, 1) for each in (counts, *tracer.inner)), *tracer.increases])
        self.is_checked, self.failed_checks = False, 0
        self.plays, self._waste = 0, 0.0  # the second is the work of its dropped plays, in whole plays
        self._objection: str | None = None

    def inputs(self, call: Call) -> tuple[Any, ...] | None:
        """None unless it is for such a call."""
        found = self.fetch(*call)
        return found if found is not None and self._matches(*found[: self._count]) else None

    def play(self, call: Call) -> Any:
        """The result and the effects, uncommitted. None if it is not for this call, or the play is dropped unseen."""
        if (inputs := self.inputs(call)) is None:  # they stay local: a real call frees the old cache layer by layer
            return None
        try:
            return self._function(*inputs)
        except Exception as error:
            raise_if_foreign(error)
            debug("a play was dropped", error)
            self._waste += (error.args[0] + 1) / self._kernels if type(error) is CheckFailed else 1
            return None

    def rehearse(self, call: Call, device: torch.device) -> Any:
        """As `play`, but the report does not count it, and the real call must fit beside it."""
        try:
            with uncounted(self._counters), beside_captures(device), with_room_to_repeat(device):
                return self.play(call)
        except Declined as reason:
            raise_if_foreign(reason)
            self._objection = str(reason)
            return None

    @property
    def objection(self) -> str | None:
        """Why it is better given up."""
        is_wasteful = self._waste > MAX_TRACES + self.plays / MAX_TRACES
        return "its branches or its errors change from call to call" if is_wasteful else self._objection


def _grows(tracer: Tracer) -> bool:
    """Whether the call puts a longer tensor or another number in the place of one that it has read, as a cache does."""
    inputs = {source: value for value, source in tracer.inputs.items()}
    changes = ((inputs[source], new) for source, new in tracer.replaced.items() if source in inputs)
    return any(old.shape != (tracer.value_of(referent_of(new)).shape if is_tensor(new) else ()) for old, new in changes)


def new_entry(call: Call, new_tracer: Callable[[set[Hashable]], ReplayTracer], counts: Counts) -> Player | Refusal:
    changing: set[Hashable] = set()
    while True:
        tracer = new_tracer(changing)
        try:
            return Player(call, tracer, counts)
        except Restart:
            continue
        except Refused as refused:
            debug(f"{type(call.args[0]).__name__} is not traced: {refused}", refused.guard)
            return Refusal(refused.guard, call, str(refused), tracer.module_calls)
        except Exception as error:
            raise_if_foreign(error)
            debug(f"{type(call.args[0]).__name__} is not traced", error)
            return Refusal(tracer.recorder.guard([]), call, f"its trace could not be made ready ({describe(error)})")
        finally:
            tracer.close()
