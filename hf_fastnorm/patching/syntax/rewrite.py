"""Rebuilds a class's `forward` from its own source, with its regions replaced by calls of their sites."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ...errors import raise_if_foreign
from ...recompiling import ast_lock, cells_holding, clone, copied, definition_of, recompiled
from ...trace.guard import Guard
from ...trace.recorder import Recorder
from .find import Found, Targets, find_regions, narrowed


class _Layer(NamedTuple):
    """A function, or one of the decorators' wrappers around it."""

    function: Any
    wrapped: Any
    holders: dict[str, CellType]  # the cells in which a wrapper holds `wrapped`


# Gives the objects that the rewritten code calls, by name, for what was found in a function.
Bind = Callable[[Found, FunctionType], dict[str, Any]]


class Rewritten:
    """A function's rewritten copy, which follows changes to the function, such as a notebook's reload."""

    def __init__(self, source: Any, targets: Targets, bind: Bind) -> None:
        self._source, self._targets, self._bind = source, targets, bind
        self.bound: dict[str, Any] = {}  # empty if nothing was rewritten
        self._rewrite()

    def current(self) -> Any:
        """The copy, or the function itself if it has no regions or it cannot be rebuilt."""
        check, function = self.latest
        return function if check(self._source, (), {}) is not None else self._rewrite()

    def guard_and_copy(self, source: Any) -> tuple[Guard, Any]:
        """None for the copy, unless there is one of this function as it is now."""
        guard, function = self._guard, self.latest[1]
        return guard, function if self.bound and guard.operands(source, (), {}) is not None else None

    def _rewrite(self) -> Any:
        layers = list(_layers(self._source))
        guard = self._guard = _guard(self._source, layers)
        with ast_lock:
            function, self.bound = _rewritten_copy(layers, self._targets, self._bind) or (self._source, {})
        self.latest = guard.operands, function  # one attribute, so that no thread sees half of a change
        return function


def _layers(function: Any) -> Iterator[_Layer]:
    """From the outermost wrapper inwards."""
    seen = set()
    while isinstance(function, FunctionType) and function not in seen:
        seen.add(function)
        wrapped = getattr(function, "__wrapped__", None)
        yield _Layer(function, wrapped, cells_holding(function, wrapped) if wrapped else {})
        function = wrapped


def _guard(source: Any, layers: list[_Layer]) -> Guard:
    """For what a copy does not share with its original. Globals and the other cells are shared."""
    recorder = Recorder(0, ())
    recorder.pin(recorder.root(0, source, "forward"))
    for function, _, holders in layers:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            recorder.pin(recorder.field(recorder.constant(function), FunctionType, name))
        for cell in holders.values():
            recorder.pin(recorder.field(recorder.constant(cell), CellType, "cell_contents"))
    return recorder.guard(())


def _rewritten_copy(layers: list[_Layer], targets: Targets, bind: Bind) -> tuple[FunctionType, dict[str, Any]] | None:
    if not layers or layers[-1].wrapped is not None or not all(each.holders for each in layers[:-1]):
        return None
    *wrappers, innermost = layers
    try:
        if (rebuilt := _rewritten_code(innermost.function, targets)) is None:
            return None
        bound = bind(rebuilt[1], innermost.function)
    except RecursionError as error:  # as on a sum of hundreds of terms, each one level deeper in the tree
        raise_if_foreign(error)
        return None
    inner = clone(innermost.function, rebuilt[0], {name: CellType(value) for name, value in bound.items()})
    # Applying a decorator again could have effects, so its wrapper is copied around the new function instead.
    for function, _, holders in reversed(wrappers):
        outer = clone(function, function.__code__, dict.fromkeys(holders, CellType(inner)))
        vars(outer)["__wrapped__"], inner = inner, outer
    return inner, bound


def _rewritten_code(function: FunctionType, targets: Targets) -> tuple[CodeType, Found] | None:
    code = function.__code__
    if (sought := narrowed(targets, code)) is None or (definition := definition_of(code, function.__globals__)) is None:
        return None
    changed = copied(definition.tree)
    if not (found := find_regions(changed, code, sought)).names:
        return None
    rebuilt = recompiled(definition, changed, found.names)
    return rebuilt and (rebuilt, found)
