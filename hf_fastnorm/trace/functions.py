"""Copies a Python function so that it finds proxies for its globals, its closure and its defaults."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from .containers import item
from .guard import MISSING, Read
from .proxies import Proxy
from .recorder import Source
from .state import State, is_pinned


def call_copy(tracer: State, source: Source, copy: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The defaults are guarded only if a call takes one."""
    code = copy.__code__
    if copy.__defaults__ is None and not all(name in kwargs for name in code.co_varnames[len(args) : code.co_argcount]):
        copy.__defaults__ = tracer.wrap(tracer.recorder.field(source, FunctionType, "__defaults__"))
    return copy(*args, **kwargs)


def copy_of(tracer: State, source: Source) -> FunctionType:
    recorder, function = tracer.recorder, source.value
    code: CodeType = recorder.pin(recorder.field(source, FunctionType, "__code__"))
    if not is_pinned(function):
        recorder.pin(recorder.field(source, FunctionType, "__globals__"))
    scan = _scan(code)
    if scan.objection:
        tracer.refuse(scan.objection)
    tracer.compares_identities |= scan.compares_identities
    tracer.compared_attributes.update(scan.compared_attributes)

    free, namespace = {}, Globals(tracer, function)
    for index, name in enumerate(code.co_freevars):
        cell = recorder.item(recorder.field(source, FunctionType, "__closure__"), index)
        free[name] = CellType(tracer.wrap(recorder.read(Read.ATTRIBUTE, cell, "cell_contents", name)))
    # Fresh code, because the interpreter caches in it where it found each global.
    copy = FunctionType(code.replace(), namespace, function.__name__, None, tuple(free.values()))
    for name in scan.compared_with:
        with suppress(KeyError):
            tracer.keep_apart(free[name].cell_contents if name in free else namespace[name])
    if code.co_kwonlyargcount and (defaults := tracer.wrap(recorder.field(source, FunctionType, "__kwdefaults__"))):
        copy.__kwdefaults__ = dict(defaults.items())
    return copy


class Globals(dict[str, Any]):
    """It stores nothing, so it hears of each read. An `except` clause makes one, to find its class."""

    def __init__(self, tracer: State, function: Any) -> None:
        super().__init__(__builtins__={"__import__": partial(_import, tracer)})
        self._tracer, self._found = tracer, dict[str, Any]()
        self._namespaces = [
            tracer.recorder.constant(namespace, namespace.get("__name__", ""))
            for namespace in (function.__globals__, function.__builtins__)
        ]

    def __missing__(self, name: str) -> Any:
        tracer = self._tracer
        if (error := sys.exc_info()[1]) is not None:
            tracer.notice(error)
        if name not in self._found:
            for namespace in self._namespaces:
                if (entry := tracer.recorder.item(namespace, name)).value is not MISSING:
                    entry.name = name
                    self._found[name] = tracer.wrap(entry)
                    break
        return self._found[name]


def _import(tracer: State, name: str, _globals: Any, _locals: Any, names: tuple[str, ...] | None, level: int) -> Any:
    """Importing what is loaded already is only a look-up."""
    modules = tracer.recorder.constant(sys.modules, "sys.modules")
    if level:
        package = item(tracer, _globals._namespaces[0], "__package__")
        name = ".".join(filter(None, [package.rsplit(".", level - 1)[0], name]))
    module = item(tracer, modules, name)
    if type(module) is not Proxy:
        tracer.refuse(f"it imports `{name}`")
    if not all(hasattr(module, each) for each in names or ()):
        tracer.refuse(f"it imports from `{name}`")
    return module if names else item(tracer, modules, name.partition(".")[0])


_TELLING = {
    number
    for name, number in dis.opmap.items()
    if re.match("MATCH_|IS_OP|PUSH_EXC_INFO|SETUP_FINALLY|(STORE|DELETE)_(DEREF|GLOBAL)", name)
}


class _Scan(NamedTuple):
    """What code may do that no proxy would hear of."""

    objection: str | None
    compares_identities: bool = False  # it has an `is` whose right side could be anything
    compared_with: tuple[str, ...] = ()  # the globals and free variables on the right side of the others
    compared_attributes: tuple[str, ...] = ()  # and the names of the attributes there


@lru_cache(maxsize=4096)
def _scan(code: CodeType) -> _Scan:
    compares_identities, compared_with, compared_attributes = False, [], []
    instructions = list(_instructions(code))
    for at, instruction in enumerate(instructions):
        name, variable, previous = instruction.opname, instruction.argval, instructions[at - 1]
        rebinds_outer = name in ("STORE_DEREF", "DELETE_DEREF") and variable in code.co_freevars
        if rebinds_outer or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return _Scan(f"it changes `{variable}`")
        if name.startswith("MATCH_"):
            return _Scan("it matches a pattern")
        if name == "POP_TOP" and _starts_bare_except(instructions, at):
            return _Scan("it has a bare `except`")
        if name == "IS_OP":
            is_free = previous.opname == "LOAD_DEREF" and previous.argval in code.co_freevars
            if instruction.is_jump_target:
                compares_identities = True
            elif is_free or previous.opname == "LOAD_GLOBAL":
                compared_with.append(previous.argval)
            elif previous.opname == "LOAD_ATTR":
                compared_attributes.append(previous.argval)
            elif previous.opname not in ("LOAD_CONST", "LOAD_COMMON_CONSTANT"):
                compares_identities = True
    return _Scan(None, compares_identities, tuple(compared_with), tuple(compared_attributes))


def _starts_bare_except(instructions: list[dis.Instruction], at: int) -> bool:
    if "PUSH_EXC_INFO" in dis.opmap:  # from Python 3.11 on
        return instructions[at - 1].opname == "PUSH_EXC_INFO"
    handlers = {each.argval for each in instructions if each.opname == "SETUP_FINALLY"}
    return instructions[at].offset in handlers


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code and of the functions inside it. `dis` is slow, so it skips any without a telling one."""
    if not _TELLING.isdisjoint(code.co_code[::2]):
        yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
