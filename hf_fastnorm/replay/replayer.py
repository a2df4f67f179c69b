"""One module's replay: which trace serves a call, or else the real code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..call_site import call_as_torch_does
from ..debug import debug, is_debugging
from ..errors import NotNow, ignoring
from ..isolation import beside_captures, require_free_to_synchronise
from ..modes import never_compiled
from ..runtime.operands import interception
from ..runtime.overrides import overridden_operators
from .agreement import agree, agree_with_copies, commit, committed_to_copies
from .counting import Counts, Tally
from .player import TOO_LITTLE, Call, Player, Refusal, ReplayTracer, new_entry
from .policy import MAX_TRACES, MAX_WORK, TRACE_COST, Debt, Pace, large_weight_size, main_input

NOT_REPLAYED = "not replayed: "
_NEW = "such a call had not come often enough"
_LARGE = "the input is too large for Python to matter"
_MAX_FAILED_CHECKS = 4  # stock does not always repeat itself

NewTracer = Callable[[Call, torch.device, set[Hashable]], ReplayTracer]


class _Outer(NamedTuple):
    """A running call of a module's real code."""

    debt: Debt
    hold: str | None  # why the modules inside it make no traces: it may get one itself, or is too large to gain


class _Running(threading.local):
    outer: _Outer | None = None


_running = _Running()


class Replayer:
    """It holds no module and no tensor. `always` lifts the limit on a call's size, and allows more futile traces."""

    def __init__(self, always: bool, new_tracer: NewTracer) -> None:
        self.counts, self.players = Counts(), list[Player]()  # the last one used comes first
        self._always, self._new_tracer, self._lock, self._pace = always, new_tracer, threading.Lock(), Pace()
        self._refusals: list[Refusal] = []
        self._refusals_left = self._refusal_period = MAX_TRACES * TRACE_COST  # calls
        # Set once the module is seen to do too little to gain. From then on the caller only counts its calls here.
        self.skipped: Tally | None = None
        self._weight_size: int | None = None
        self._debt: Debt | None = None
        self._last_outer: _Outer | None = None

    @never_compiled
    def __call__(
        self, module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Gives what `run(module, *args, **kwargs)` does. It is for calls without gradients."""
        main = main_input(args, kwargs)
        if reason := _objection(main):
            self.counts.calls[NOT_REPLAYED + reason] += 1
            return call_as_torch_does(run, module, args, kwargs)
        call = Call(run, (module, *args), kwargs)
        if self._is_large(module, main):
            return self._run(call, hold=_LARGE)
        for player in self.players:
            if not player.is_checked:
                if (played := player.rehearse(call, main.device)) is not None:
                    return self._check(player, played, call, main.device)
            elif (played := player.play(call)) is not None:
                commit(played[1])
                self._note_play(player, module)
                return played[0]
            if (reason := player.objection) and player.inputs(call):
                self._retire(player, call, reason)
        return self._miss(call, main.device)

    def _is_large(self, module: nn.Module, main: Tensor) -> bool:
        if self._weight_size is None:
            self._weight_size = large_weight_size(module)
        rows = main.shape[:-1].numel() if main.is_floating_point() else main.numel()
        return rows * self._weight_size > MAX_WORK["cuda" if main.is_cuda else "cpu"] and not self._always

    def _debt_of(self, module: nn.Module) -> Debt:
        """That of the outermost module that is running, so that all of a model's traces count together."""
        if (outer := _running.outer) is not None:
            return outer.debt
        if self._debt is None:
            self._debt = Debt(module, free_traces=2 * MAX_TRACES if self._always else 2)
        return self._debt

    def _note_play(self, player: Player, module: nn.Module) -> None:
        player.plays += 1
        player.tally.times += 1
        self._pace.note_play()
        debt = self._debt_of(module)
        debt.amount = max(debt.amount - player.modules, 0)
        if self.counts.unit is not self.counts or self.counts.is_gap or player is not self.players[0]:
            self.players = [player, *(other for other in self.players if other is not player)]
            for counts in player.inner:
                counts.unit, counts.is_gap = self.counts, False

    def _miss(self, call: Call, device: torch.device) -> Any:
        """Serves a call that no trace has played."""
        if refusal := self._refusal_for(call):
            if refusal.reason == TOO_LITTLE and not self.players:
                self.skipped = self.counts.tally([(self.counts.calls, NOT_REPLAYED + TOO_LITTLE, 1)])
            return self._run(call, refusal.reason)
        self._pace.note_miss()
        # A module that the outer one calls again and again, as in a loop that generates, does not wait for it.
        if (outer := _running.outer) is not None and outer.hold and outer is not self._last_outer:
            self._last_outer = outer
            return self._run(call, hold=outer.hold)
        for player in self.players if is_debugging() else ():
            cause = player.guard.failure(*call) or "its tensors are of another kind, or a check failed"
            debug(f"{type(call.args[0]).__name__} missed a trace: {cause}")

        debt = self._debt_of(call.args[0])
        if self._pace.is_due(debt) and not self._lock.locked():
            with self._lock:
                entry = self._trace(call, device, debt)
            if isinstance(entry, Refusal):
                result = self._run(call, entry.reason)  # if it raises, the input was at fault
                self._refusals = [entry, *self._refusals][:MAX_TRACES]
                return result
            if entry is not None and (played := entry.rehearse(call, device)):
                return self._check(entry, played, call, device)
        return self._run(call, "what its code reads changes too often" if self._pace.is_backing_off(debt) else None)

    def _refusal_for(self, call: Call) -> Refusal | None:
        refusal = next((refusal for refusal in self._refusals if refusal.covers(call)), None)
        if refusal is not None:
            self._pace.note_refusal()
            self._refusals_left -= 1
            if self._refusals_left < 0:  # its guard says nothing of sizes, values or free memory
                self._refusal_period *= 4
                self._refusals, self._refusals_left = [], self._refusal_period
        return refusal

    def _trace(self, call: Call, device: torch.device, debt: Debt) -> Player | Refusal | None:
        with ignoring(NotNow), beside_captures(device):
            require_free_to_synchronise(device)
            self._pace.note_trace()
            entry = new_entry(call, partial(self._new_tracer, call, device), self.counts)
            debt.amount += TRACE_COST * entry.modules
            if isinstance(entry, Player):
                self.players = [entry, *self.players][:MAX_TRACES]
            return entry
        return None

    def _check(self, player: Player, played: tuple[Any, Any], call: Call, device: torch.device) -> Any:
        """Makes the real call, and holds a new trace to it."""
        copies = None
        with ignoring(torch.OutOfMemoryError), beside_captures(device):
            copies = committed_to_copies(played[1])
        result = self._run(call)
        self._judge(player, played[0], copies, result, call, device)
        return result

    def _judge(self, player: Player, played: Any, copies: Any, result: Any, call: Call, device: torch.device) -> None:
        with ignoring(NotNow, torch.OutOfMemoryError), beside_captures(device):
            require_free_to_synchronise(device)
            player.is_checked = copies is not None and agree(played, result) and agree_with_copies(copies)
            player.failed_checks += not player.is_checked
        if player.failed_checks >= _MAX_FAILED_CHECKS:
            self._retire(player, call, "its trace did not give the bits or the effects of the real call")

    def _retire(self, player: Player, call: Call, reason: str) -> None:
        debug(f"{type(call.args[0]).__name__} gives up a trace: {reason}")
        self.players = [other for other in self.players if other is not player]
        self._refusals = [Refusal(player.guard, call, reason), *self._refusals][:MAX_TRACES]

    def _run(self, call: Call, refusal: str | None = None, hold: str = _NEW) -> Any:
        """Runs the real code. Only after a refusal do the modules inside it make traces of their own."""
        self.counts.calls[NOT_REPLAYED + (refusal or hold)] += 1
        if refusal:
            self.counts.refusal, self.counts.is_gap = refusal, True
        module, outer = call.args[0], _running.outer
        try:
            _running.outer = _Outer(self._debt_of(module), None if refusal else hold)
            return call_as_torch_does(call.function, module, call.args[1:], call.kwargs)
        finally:
            _running.outer = outer


def _objection(main: Tensor | None) -> str | None:
    if main is None:
        return "it is given no plain tensor"
    if reason := interception(()):
        return reason
    if overridden_operators():
        return "an operator has been overridden through torch.library"
    is_dense = (main.is_cuda or main.is_cpu) and not main.is_nested
    return None if is_dense else "only dense tensors on CUDA GPUs and CPUs are played"
