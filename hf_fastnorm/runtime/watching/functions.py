"""Copies a Python function so that it finds stand-ins for its globals, its closure and its defaults."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..guard import MISSING, Read
from .recorder import Source
from .standins import StandIn

if TYPE_CHECKING:
    from .watcher import Watcher


def is_top_level(function: FunctionType) -> bool:
    """Whether it belongs to a class or a Python module. Any other may be one of many alike, and hold a weight."""
    return function.__closure__ is None and "<" not in function.__qualname__


def copy_for_call(watcher: Watcher, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionType:
    recorder, function = watcher.recorder, source.value
    code: CodeType = recorder.pin(recorder.field(source, FunctionType, "__code__"))
    if not is_top_level(function):
        recorder.pin(recorder.field(source, FunctionType, "__globals__"))
    survey = _survey(code)
    if survey.objection:
        watcher.refuse(survey.objection)
    watcher.compares_identities |= survey.compares_identities
    watcher.compared_attributes.update(survey.compared_attributes)

    cells, namespace = [], Globals(watcher, function)
    for index, name in enumerate(code.co_freevars):
        cell = recorder.read(Read.ITEM, recorder.field(source, FunctionType, "__closure__"), index)
        cells.append(CellType(watcher.stand_in(recorder.read(Read.ATTRIBUTE, cell, "cell_contents", name))))
    # Fresh code, because the interpreter caches in it where it found each global.
    copy = FunctionType(code.replace(), namespace, function.__name__, None, tuple(cells))
    free = dict(zip(code.co_freevars, cells, strict=True))
    for name in survey.compared_with:
        with suppress(KeyError):
            watcher.compares_with(free[name].cell_contents if name in free else namespace[name])

    if not kwargs.keys() >= set(code.co_varnames[len(args) : code.co_argcount]):
        copy.__defaults__ = watcher.stand_in(recorder.field(source, FunctionType, "__defaults__"))
    if code.co_kwonlyargcount and (
        defaults := watcher.stand_in(recorder.field(source, FunctionType, "__kwdefaults__"))
    ):
        copy.__kwdefaults__ = dict(defaults.items())
    return copy


class Globals(dict[str, Any]):
    def __init__(self, watcher: Watcher, function: Any) -> None:
        super().__init__(__builtins__={"__import__": partial(_import, watcher)})
        self._watcher, self._namespaces = watcher, (function.__globals__, function.__builtins__)

    def __missing__(self, name: str) -> Any:
        recorder = self._watcher.recorder
        for namespace in self._namespaces:
            entry = recorder.read(Read.ITEM, recorder.constant(namespace), name, name)
            if entry.value is not MISSING:
                return self._watcher.stand_in(entry)
            recorder.pin(entry)
        raise KeyError(name)


def _import(watcher: Watcher, name: str, _globals: Any, _locals: Any, names: tuple[str, ...] | None, level: int) -> Any:
    """Importing what is loaded already is only a look-up."""
    recorder = watcher.recorder

    def loaded(name: str) -> Any:
        entry = recorder.read(Read.ITEM, recorder.constant(sys.modules), name, name)
        module = watcher.stand_in(entry) if entry.value is not MISSING else recorder.pin(entry)
        if level or type(module) is not StandIn:
            watcher.refuse(f"it imports `{name}`")
        return module

    module = loaded(name)
    if not all(hasattr(module, each) for each in names or ()):
        watcher.refuse(f"it imports from `{name}`")
    return module if names else loaded(name.partition(".")[0])


class _Survey(NamedTuple):
    """What code may do that no stand-in would hear of."""

    objection: str | None
    compares_identities: bool = False  # it has an `is` whose right side could be anything
    compared_with: tuple[str, ...] = ()  # the globals and free variables on the right side of the others
    compared_attributes: tuple[str, ...] = ()  # and the names of the attributes there


@lru_cache(maxsize=1024)
def _survey(code: CodeType) -> _Survey:
    compares_identities, compared_with, compared_attributes = False, [], []
    for previous, instruction in pairwise(_instructions(code)):
        name, variable = instruction.opname, instruction.argval
        rebinds_outer = name in ("STORE_DEREF", "DELETE_DEREF") and variable in code.co_freevars
        if rebinds_outer or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return _Survey(f"it changes `{variable}`")
        if name.startswith("MATCH_"):
            return _Survey("it matches a pattern")
        if name == "IS_OP":
            is_free = previous.opname == "LOAD_DEREF" and previous.argval in code.co_freevars
            is_named = is_free or previous.opname == "LOAD_GLOBAL"
            is_attribute = previous.opname == "LOAD_ATTR"
            is_known = is_named or is_attribute or previous.opname == "LOAD_CONST"
            compares_identities |= instruction.is_jump_target or not is_known
            compared_attributes += [previous.argval] * is_attribute
            compared_with += [previous.argval] * is_named
    return _Survey(None, compares_identities, tuple(compared_with), tuple(compared_attributes))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
