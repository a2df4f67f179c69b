"""Whether calling a layer does nothing but call its patched `forward`. Only then may replay stand in for the call."""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from ..runtime.watching import tensors
from ..runtime.watching.recorder import Recorder, Source
from ..runtime.watching.standins import NO_SLOT, Role, StandIn, role_of
from ..runtime.watching.watcher import Watcher

LONGEST_WAIT = 512  # calls between two watches

_DOES_MORE = "it does more than hand its arguments to `forward`"


class Entrance:
    """For one layer and one kind of call. Hooks, wrappers and a class's own `__call__` all come before `forward`."""

    def __init__(self) -> None:
        self._holds: Callable[..., Any] = lambda *call: None
        self._wait, self._next_wait = 0, 1

    def is_clear(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._holds(layer, args, kwargs) is not None:
            return True
        self._wait -= 1
        if self._wait >= 0:
            return False
        self._wait = self._next_wait = min(2 * self._next_wait, LONGEST_WAIT)
        watcher = _EntranceWatcher(Recorder(len(args), tuple(kwargs)), Tensor.detach)
        try:
            watcher.run(layer, args, kwargs)
            if watcher.refusal is not None:
                return False
            self._holds = watcher.recorder.guard().remembering(tuple(range(1, 1 + len(args) + len(kwargs))))
        finally:
            vars(watcher).clear()  # it is in a cycle with its stand-ins, which would keep the layer alive
        return self._holds(layer, args, kwargs) is not None


class _EntranceWatcher(Watcher):
    """It does not follow `forward`, and lets nothing happen after it."""

    _given: list[Any] | None = None  # what the layer was called with
    _result: StandIn | None = None  # of `forward`, from the moment when that is reached
    _steps_before_forward = 0

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = role_of(callee).source.value
        if self._given is None:
            self._given = _flat(callee, args, kwargs)
        has_handlers = type(function) is FunctionType and _has_handlers(function.__code__)
        if self._result is not None or has_handlers or tensors.is_operation(function):
            self.refuse(_DOES_MORE)
        return super().call(callee, args, kwargs)

    def call_patched(self, module: StandIn, patch: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, handed_on = self._given or [], _flat(module, args, kwargs)
        if self.scopes or len(given) != len(handed_on) or not all(map(operator.is_, given, handed_on)):
            self.refuse(_DOES_MORE)
        self._result = StandIn(Role(self, Source(NO_SLOT, None, "the result")))
        self._steps_before_forward = len(self.recorder.steps)
        return self._result

    def attribute(self, owner: StandIn, name: str) -> Any:
        return super().attribute(owner, name) if self._result is None else self.refuse(_DOES_MORE)

    def special_method(self, owner: StandIn, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return super().special_method(owner, name, args, kwargs) if self._result is None else self.refuse(_DOES_MORE)

    def _check_what_is_left(self) -> None:
        if len(self.recorder.steps) > self._steps_before_forward:  # it has read a global since
            self.refuse(_DOES_MORE)
        super()._check_what_is_left()

    def _returned(self, result: Any) -> None:
        if result is not self._result:
            self.refuse(_DOES_MORE)

    def _new_operand(self, source: Source) -> StandIn:
        """Without a probe, the code cannot compute with it."""
        self.recorder.pin_type(source)
        return StandIn(Role(self, source))


def _flat(module: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [module, *args, *(part for pair in kwargs.items() for part in pair)]


@lru_cache(maxsize=256)
def _has_handlers(code: CodeType) -> bool:
    """No watch shows what a `try` would do with an error."""
    return any(each.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") for each in dis.get_instructions(code))
