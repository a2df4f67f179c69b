"""One layer's replay: which of its calls are worth recording, and how each call is served."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Declined, raise_if_foreign
from ..modes import never_compiled
from ..runtime.operands import interception, modes
from .counting import Counters, uncounted
from .cuda.segments import GraphedSegment, graphed
from .frequency import MOST_COUNTED, Frequency
from .interception import ForwardOf
from .observation import Observation, Outline
from .player import Player, kind_of
from .printing import Play
from .recording import record
from .resuming import Unfinished, resume
from .script import Segment
from .stack import EARNED_BY_REPLAY, EARNED_OTHERWISE, MOST_PLAYERS, WATCH_COST, Shape, Stack
from .watcher import Brief, LayerWatcher

REPLAYED = "replayed"
NOT_REPLAYED = "not replayed: "
_NEW = f"{NOT_REPLAYED}its shape had not come often enough"
_UNAFFORDABLE = f"{NOT_REPLAYED}its shapes or what its code reads change too often"
_LARGE = f"{NOT_REPLAYED}the input is too large for Python to matter"
_WATCHED = f"{NOT_REPLAYED}a tracer or a torch mode is watching the operations"
_CUT_SHORT = f"{NOT_REPLAYED}an error or a change turned up after a gap"

LONGEST_WAIT = 8  # calls, for a like layer to record
FEWEST_STEPS = 2  # a script with less gains nothing
REFUSALS_TOLD = 256  # to like layers, before one of them tries again
REST = 512  # calls, before a layer that could not be recorded is tried again
# Rows times the layer's weights: beyond this the device takes longer than the Python does.
MOST_WORK = {"cuda": 3e10, "cpu": 2e8}
FEW_ROWS = 64  # always worth it, since most of a layer's experts do nothing then


class Host(NamedTuple):
    """What replay needs to know of patches."""

    new_watcher: Callable[[Brief], LayerWatcher]
    counters: Callable[[nn.Module], Counters]  # of the regions in a layer
    observed_code: Callable[[nn.Module], ForwardOf]  # for a layer: what its modules run while they are observed


class _Tape(NamedTuple):
    player: Player
    segments: Sequence[Segment]
    play: Play
    modes: tuple[int, ...]


class Replayer:
    """It holds no module and no tensor."""

    def __init__(self, stack: Stack, host: Host) -> None:
        self.stack, self._host = stack, host
        self.calls: Counter[str] = Counter()  # by how they were served
        self._tapes: dict[torch.Size, list[_Tape]] = {}
        self._frequency = Frequency(stack)
        self._outlines: dict[torch.Size, Outline] = {}  # of the first of two observed calls
        self._waited = 0  # calls in a row, for another layer to record
        self._unfit: deque[Player] = deque(maxlen=MOST_PLAYERS)  # those that failed this layer after a gap
        self._resting: dict[torch.Size, tuple[str, int]] = {}  # why a shape is left alone, and for how many calls

    def __call__(self, layer: nn.Module, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.call((layer, *args), kwargs)
        return run(layer, *args, **kwargs) if result is NotImplemented else result

    @never_compiled
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call without gradients; `args` starts with the layer. NotImplemented if its code must run."""
        if torch._C._is_tracing():
            return NotImplemented
        hidden = args[1] if len(args) > 1 else next(filter(torch.is_tensor, kwargs.values()), None)
        if type(hidden) is not Tensor or hidden.is_nested:
            self.calls[f"{NOT_REPLAYED}its first argument is no plain tensor"] += 1
            return NotImplemented
        size = hidden.shape
        for tape in self._tapes.get(size, ()):
            if tape.modes == modes():
                result = tape.play(args, kwargs)
                if type(result) is not Unfinished:
                    self.calls[REPLAYED] += 1
                    self.stack.credit += EARNED_BY_REPLAY
                    return result
                if result.done or not result.is_outdated:
                    return self._finish(tape, result, size, args, kwargs)
        self.stack.credit += 1 if self.stack.always else EARNED_OTHERWISE
        if size in self._resting or self._frequency.is_often(size):
            return self._call_without_tape(hidden, args, kwargs)
        self.calls[_NEW] += 1
        return NotImplemented

    def gaps(self) -> list[str]:
        players = (tape.player for tapes in list(self._tapes.values()) for tape in tapes)
        return list({each.gap.name: None for player in players for each in player.script.stretches if each.gap})

    def graphed_segments(self) -> list[GraphedSegment]:
        segments = (each for tapes in list(self._tapes.values()) for tape in tapes for each in tape.segments)
        return [each for each in segments if type(each) is GraphedSegment]

    def settle(self) -> None:
        """Brings the counts of the layer's regions up to date."""
        for segment in self.graphed_segments():
            segment.settle()

    def _finish(
        self, tape: _Tape, unfinished: Unfinished, size: torch.Size, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.calls[_CUT_SHORT] += 1
        if unfinished.is_outdated:
            self._unfit.append(tape.player)
            self._tapes[size] = [each for each in self._tapes.get(size, ()) if each is not tape]
        return resume(args[0], args[1:], kwargs, unfinished.done) if unfinished.done else NotImplemented

    def _call_without_tape(self, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stack, size = self.stack, hidden.shape
        if (reason := self._objection(hidden, args[0])) is None and stack.lock.acquire(blocking=False):
            try:
                shape, kind = stack.shape(size), kind_of(args[0])
                fit = (each for each in shape.players if each not in self._unfit and self._lacks(size, each))
                player = next((each for each in fit if each.kind == kind and each.covers(args, kwargs)), None)
                if player is None:
                    return self._observe(shape, hidden, args, kwargs)
                self._adopt(player, hidden, args[0])
            finally:
                stack.lock.release()
            return self.call(args, kwargs)
        self.calls[reason or _NEW] += 1
        return NotImplemented

    def _objection(self, hidden: Tensor, layer: nn.Module) -> str | None:
        size, stack = hidden.shape, self.stack
        if size in self._resting:
            reason, left = self._resting.pop(size, (_NEW, 0))
            if left:
                self._resting[size] = reason, left - 1
            return reason
        device = hidden.device.type
        if device not in MOST_WORK:
            return self._rest(size, f"{NOT_REPLAYED}only CUDA GPUs and CPUs have a player")
        if interception((hidden,)) or (device == "cuda" and torch.cuda.is_current_stream_capturing()):
            return _WATCHED
        if device == "cuda" and torch.cuda.get_sync_debug_mode():
            return f"{NOT_REPLAYED}the sync debug mode is on"
        rows = size[:-1].numel() if hidden.is_floating_point() else size.numel()
        if (
            not stack.always
            and rows > FEW_ROWS
            and rows * sum(map(Tensor.numel, layer.parameters())) > MOST_WORK[device]
        ):
            return self._rest(size, _LARGE)
        return None

    def _rest(self, size: torch.Size, reason: str) -> str:
        if len(self._resting) > MOST_COUNTED:
            self._resting.clear()
        self._resting[size] = reason, REST
        return reason

    def _lacks(self, size: torch.Size, player: Player) -> bool:
        return not any(tape.player is player and tape.modes == modes() for tape in self._tapes.get(size, ()))

    def _adopt(self, player: Player, hidden: Tensor, layer: nn.Module) -> None:
        size = hidden.shape
        if player.computing_steps < FEWEST_STEPS:
            self._rest(size, f"{NOT_REPLAYED}nearly all of it is in gaps")
            return
        segments = player.segments
        if hidden.is_cuda:
            segments = graphed(player, self.stack, hidden.device, self._host.counters(layer))
        # Shapes and players that the stack has given up go here too, and their graphs with them.
        kept = {
            key: [tape for tape in tapes if tape.player in self.stack.shapes[key].players]
            for key, tapes in self._tapes.items()
            if key in self.stack.shapes
        }
        self._tapes = kept | {size: [_Tape(player, segments, player.bind(segments), modes()), *kept.get(size, ())]}

    def _observe(self, shape: Shape, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Two calls are observed, to tell which tensors change their shape. The second is recorded."""
        stack, size, layer = self.stack, hidden.shape, args[0]
        kind = kind_of(layer)
        if kind in shape.refusals:
            reason, left = shape.refusals.pop(kind)
            if left:
                shape.refusals[kind] = reason, left - 1
                self.calls[self._rest(size, reason)] += 1
                return NotImplemented
        waits = shape.scouts.setdefault(kind, id(self)) not in (None, id(self)) and self._waited < LONGEST_WAIT
        self._waited = (self._waited + 1) * waits
        if stack.credit < 0 or waits:
            self.calls[_NEW if waits else _UNAFFORDABLE] += 1
            return NotImplemented

        earlier = self._outlines.pop(size, None)
        observation = Observation(layer, args[1:], kwargs, self._host.observed_code(layer))
        try:
            if earlier is None:
                self._outlines = {key: each for key, each in self._outlines.items() if key in stack.shapes}
                self._outlines[size] = observation.outline()
                stack.pay(1)
            else:
                shape.scouts[kind] = None
                brief = Brief(observation, hidden.device, observation.changing(earlier), stack.numbering, set())
                with uncounted(self._host.counters(layer)):
                    player = record(brief, self._host.new_watcher, lambda: stack.pay(WATCH_COST))
                shape.players = [player, *shape.players][:MOST_PLAYERS]
            self.calls[_NEW] += 1
        except Exception as error:  # the layer has run, so its result must be given whatever goes wrong here
            raise_if_foreign(error)
            shape.refusals[kind] = NOT_REPLAYED + _cause(error), REFUSALS_TOLD
            self.calls[self._rest(size, shape.refusals[kind][0])] += 1
        return observation.calls[0].result


def _cause(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "memory ran out while recording"
    return str(error) if isinstance(error, Declined) else f"recording failed ({type(error).__name__})"
