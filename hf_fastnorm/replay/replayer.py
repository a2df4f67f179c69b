"""One module's replay: when a call is traced, and which trace serves it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..debug import debug, is_debugging
from ..errors import NotNow, ignoring
from ..isolation import require_free_to_synchronise
from ..modes import never_compiled
from ..runtime.operands import interception
from ..runtime.overrides import overridden_operators
from .agreement import agree, agree_with_copies, commit, committed_to_copies
from .counting import Counts
from .player import Call, Player, Refusal, ReplayTracer, new_entry

# docs/replay.md gives the measurement behind each of these, and behind the graphs' bound in cuda/cache.py.
CALLS_BEFORE_A_TRACE = 2
CALLS_FOR_A_TRACE = 32  # a trace takes about as long as this many calls
MAX_TRACES = 8  # that a module keeps. It is also how many tries anything gets before it counts as futile.
MAX_WORK = {"cuda": 1e10, "cpu": 1e8}  # rows times a large weight's size. Beyond it the device sets the pace.

NOT_REPLAYED = "not replayed: "
_NEW = "such a call had not come often enough"
_RESTLESS = "what its code reads changes too often"

NewTracer = Callable[[Call, torch.device, int, set[Hashable]], ReplayTracer]


class _Outer(threading.local):
    call: object = None  # stands for a running call of a module that may yet be traced whole


_outer = _Outer()


class Replayer:
    """It holds no module and no tensor. `always` lifts the limit on a call's size."""

    def __init__(self, always: bool, new_tracer: NewTracer) -> None:
        self.counts, self.players = Counts(), list[Player]()  # the last one used comes first
        self._always, self._new_tracer, self._lock = always, new_tracer, threading.Lock()
        self._refusals: list[Refusal] = []
        self._weight_size: int | None = None
        self._misses = 0.0
        self._traces = self._plays = self._plays_at_last_miss = 0
        self._unused = 0  # the traces in a row after which no call was served
        self._last_outer: object = None

    @never_compiled
    def __call__(
        self, module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Gives what `run(module, *args, **kwargs)` does. It is for calls without gradients."""
        main = _main_input(args, kwargs)
        if reason := self._objection(module, main):
            self.counts.calls[NOT_REPLAYED + reason] += 1
            return run(module, *args, **kwargs)
        call = Call(run, (module, *args), kwargs)
        for player in self.players:
            if (inputs := player.inputs(call)) is None:
                continue
            if not player.is_checked:
                if (played := player.rehearse(inputs)) is not None:
                    return self._check(player, played, call, main.device)
            elif (played := player.play(inputs)) is not None:
                commit(played[1])
                player.plays += 1
                player.tally.times += 1
                self._plays, self._unused = self._plays + 1, 0
                if player is not self.players[0]:
                    self.players = [player, *(other for other in self.players if other is not player)]
                return played[0]
            if player.waste > MAX_TRACES + player.plays / MAX_TRACES:
                self._retire(player, call, "its branches or its errors change from call to call")
        return self._miss(call, main.device)

    def _objection(self, module: nn.Module, main: Any) -> str | None:
        if main is None:
            return "it is given no plain tensor"
        if reason := interception(()):
            return reason
        if overridden_operators():
            return "an operator has been overridden through torch.library"
        device = "cuda" if main.is_cuda else "cpu" if main.is_cpu else None
        if device is None or main.is_nested:
            return "only dense tensors on CUDA GPUs and CPUs are played"
        if self._weight_size is None:
            self._weight_size = _large_weight_size(module)
        rows = main.shape[:-1].numel() if main.is_floating_point() else main.numel()
        is_large = rows * self._weight_size > MAX_WORK[device] and not self._always
        return "the input is too large for Python to matter" if is_large else None

    def _miss(self, call: Call, device: torch.device) -> Any:
        """Serves a call that no trace has played."""
        for refusal in self._refusals:
            if refusal.covers(call):
                self._unused = 0
                return self._run_in_parts(call, refusal.reason)
        # A kind of call that comes only now and then, as a prompt does between steps, must first have cost as much.
        self._misses += 1 if self._plays == self._plays_at_last_miss else CALLS_BEFORE_A_TRACE / CALLS_FOR_A_TRACE
        self._plays_at_last_miss = self._plays
        # A module that the outer one calls again and again, as in a loop that generates, does not wait for it.
        if _outer.call is not None and _outer.call is not self._last_outer:
            self._last_outer = _outer.call
            return self._run_whole(call)
        for player in self.players if is_debugging() else ():
            cause = player.guard.failure(*call) or "its tensors are of another kind, or a check failed"
            debug(f"{type(call.args[0]).__name__} missed a trace: {cause}")

        # Each trace that plays have not paid for, past the first few, makes the wait four times as long.
        excess = max(self._unused - 1, self._traces + 1 - MAX_TRACES - self._plays // CALLS_FOR_A_TRACE, 0)
        if self._misses > CALLS_BEFORE_A_TRACE * 4**excess and not self._lock.locked():
            with self._lock:
                entry = self._trace(call, device)
            if isinstance(entry, Refusal):
                result = self._run_in_parts(call, entry.reason)  # if it raises, the input was at fault
                self._refusals = [entry, *self._refusals][:MAX_TRACES]
                return result
            if entry is not None and (inputs := entry.inputs(call)) and (played := entry.rehearse(inputs)):
                return self._check(entry, played, call, device)
        return self._run_in_parts(call, _RESTLESS) if excess else self._run_whole(call)

    def _trace(self, call: Call, device: torch.device) -> Player | Refusal | None:
        with ignoring(NotNow):
            require_free_to_synchronise(device)
            self._misses, self._traces, self._unused = 0.0, self._traces + 1, self._unused + 1
            max_copied_bytes = int(MAX_WORK[device.type]) // 32  # copying these takes about as long
            entry = new_entry(call, partial(self._new_tracer, call, device, max_copied_bytes), self.counts)
            if isinstance(entry, Player):
                self.players = [entry, *self.players][:MAX_TRACES]
            return entry
        return None

    def _check(self, player: Player, played: tuple[Any, Any], call: Call, device: torch.device) -> Any:
        """Makes the real call, and holds a new trace to it."""
        copies = None
        with ignoring(torch.OutOfMemoryError):
            copies = committed_to_copies(played[1])
        result = self._run_whole(call)
        self._judge(player, played[0], copies, result, call, device)
        return result

    def _judge(self, player: Player, played: Any, copies: Any, result: Any, call: Call, device: torch.device) -> None:
        with ignoring(NotNow, torch.OutOfMemoryError):
            require_free_to_synchronise(device)
            player.is_checked = copies is not None and agree(played, result) and agree_with_copies(copies)
            player.failed_checks += not player.is_checked
        if player.is_checked:
            for counts in player.inner:
                counts.unit, counts.refusal = self.counts, None
        elif player.failed_checks >= MAX_TRACES // 2:  # stock does not always repeat itself
            self._retire(player, call, "its trace did not give the bits or the effects of the real call")

    def _retire(self, player: Player, call: Call, reason: str) -> None:
        debug(f"{type(call.args[0]).__name__} gives up a trace: {reason}")
        self.players = [other for other in self.players if other is not player]
        self._refusals = [Refusal(player.guard, call, reason), *self._refusals][:MAX_TRACES]

    def _run_whole(self, call: Call) -> Any:
        """Runs the real code. The modules inside it start no traces, since one of this module may soon cover them."""
        self.counts.calls[NOT_REPLAYED + _NEW] += 1
        outer = _outer.call
        try:
            _outer.call = object()
            return call.function(*call.args, **call.kwargs)
        finally:
            _outer.call = outer

    def _run_in_parts(self, call: Call, reason: str) -> Any:
        """Runs the real code, and lets the modules inside it be replayed."""
        self.counts.calls[NOT_REPLAYED + reason] += 1
        self.counts.refusal = reason
        return call.function(*call.args, **call.kwargs)


def _large_weight_size(module: nn.Module) -> int:
    """Of a matrix that only a tenth exceed: neither an embedding nor an adapter."""
    sizes = sorted(
        weight.numel() for weight in module.parameters() if type(weight) is nn.Parameter and weight.ndim == 2
    )
    return sizes[len(sizes) * 9 // 10 - 1] if sizes else 1


def _main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The tensor whose rows say how large the call is: the first, masks and positions aside."""
    for value in args:
        if type(value) is Tensor:
            return value
    tensors = {name: value for name, value in kwargs.items() if type(value) is Tensor}
    main = (value for name, value in tensors.items() if "mask" not in name and "position" not in name)
    return next(main, next(iter(tensors.values()), None))
