"""Rebuilds a class's `forward` from its own source, with its regions replaced by calls of their sites."""

from __future__ import annotations
import __future__

import ast
import dis
import itertools
import linecache
import threading
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from functools import WRAPPER_ASSIGNMENTS, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ...runtime.guard import Check, Guard, Read, Step
from .find import Found, Targets, find_regions, narrowed
from .trees import copied

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_SCOPE_FLAGS = 0x10 | 0x40 | 0x8000000  # CO_NESTED, CO_NOFREE, CO_METHOD: they tell where the code was defined
_lock = threading.RLock()  # in some releases of Python 3.11 and 3.12, `ast` is not safe in two threads at once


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

    def _rewrite(self) -> Any:
        layers = list(_layers(self._source))
        guard = _guard(self._source, layers)
        with _lock:
            function, self.bound = _rewritten_copy(layers, self._targets, self._bind) or (self._source, {})
        self.latest = guard.operands, function  # one attribute, so that no thread sees half of a change
        return function


def _layers(function: Any) -> Iterator[_Layer]:
    """From the outermost wrapper inwards."""
    seen = set()
    while isinstance(function, FunctionType) and function not in seen:
        seen.add(function)
        wrapped = getattr(function, "__wrapped__", None)
        holders = {name: cell for name, cell in _cells(function).items() if wrapped and _holds(cell, wrapped)}
        yield _Layer(function, wrapped, holders)
        function = wrapped


def _guard(source: Any, layers: list[_Layer]) -> Guard:
    """For what a copy does not share with its original. Globals and the other cells are shared."""
    owners: list[tuple[Any, tuple[str, ...]]]
    owners = [(layer.function, ("__code__", "__defaults__", "__kwdefaults__")) for layer in layers]
    owners += [(cell, ("cell_contents",)) for layer in layers for cell in layer.holders.values()]
    steps, slots = [Step(Check.IS, 0, source)], itertools.count(1)
    for owner, names in owners:
        steps.append(Step(Read.CONSTANT, 0, owner))
        owner_slot = next(slots)
        for name in names:
            steps.append(Step(Read.FIELD, owner_slot, vars(type(owner))[name]))
            steps.append(Step(Check.IS, next(slots), getattr(owner, name)))
    return Guard(steps, 0, (), ())


def _rewritten_copy(layers: list[_Layer], targets: Targets, bind: Bind) -> tuple[FunctionType, dict[str, Any]] | None:
    if not layers or layers[-1].wrapped is not None or not all(each.holders for each in layers[:-1]):
        return None
    *wrappers, innermost = layers
    if (rebuilt := _rewritten_code(innermost.function, targets)) is None:
        return None
    bound = bind(rebuilt[1], innermost.function)
    inner = _clone(innermost.function, rebuilt[0], {name: CellType(value) for name, value in bound.items()})
    # Applying a decorator again could have effects, so its wrapper is copied around the new function instead.
    for function, _, holders in reversed(wrappers):
        outer = _clone(function, function.__code__, dict.fromkeys(holders, CellType(inner)))
        vars(outer)["__wrapped__"], inner = inner, outer
    return inner, bound


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # empty
        return False


def _clone(function: FunctionType, code: CodeType, new_cells: dict[str, CellType]) -> FunctionType:
    cells = _cells(function) | new_cells
    closure = tuple(cells[name] for name in code.co_freevars)
    clone = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", *WRAPPER_ASSIGNMENTS):  # these leave deferred annotations unevaluated
        setattr(clone, name, getattr(function, name))
    vars(clone).update(vars(function))
    return clone


def _rewritten_code(function: FunctionType, targets: Targets) -> tuple[CodeType, Found] | None:
    code = function.__code__
    if (sought := narrowed(targets, code)) is None:
        return None
    linecache.checkcache(code.co_filename)
    located = _locate(_parse("".join(linecache.getlines(code.co_filename, function.__globals__))), code)
    if located is None:
        return None
    owner, definition = located
    changed = copied(definition)
    if not (found := find_regions(changed, code, sought)).names:
        return None
    try:
        # The file may have changed since it was imported.
        faithful = _fingerprint(_compile(owner, definition, code)) == _fingerprint(code)
        return (_compile(owner, changed, code, found.names), found) if faithful else None
    except SyntaxError:
        return None


@lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _locate(node: ast.AST, code: CodeType, owner: str = "_") -> tuple[str, ast.FunctionDef] | None:
    """The function's definition, and the name of the class that it stands in."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            continue
        first_line = min(each.lineno for each in (child, *getattr(child, "decorator_list", ())))
        if isinstance(child, ast.FunctionDef) and (child.name, first_line) == (code.co_name, code.co_firstlineno):
            return owner, child
        if first_line <= code.co_firstlineno <= (child.end_lineno or 0):
            return _locate(child, code, child.name if isinstance(child, ast.ClassDef) else owner)
    return None


def _compile(owner: str, definition: ast.FunctionDef, like: CodeType, added: Collection[str] = ()) -> CodeType:
    """Compiles the definition with its own lines, in a scope with the same free variables and mangled names."""
    free = ", ".join(name for name in (*added, *like.co_freevars) if name != "__class__")
    scope = "pass" if owner in like.co_freevars else f"global {owner}"
    module = ast.parse(f"def enclosing({free}):\n {scope}\n class {owner}: pass")
    next(node for node in ast.walk(module) if isinstance(node, ast.ClassDef)).body = [definition]
    flags = like.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    return next(
        code for code in _nested(compiled) if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno)
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    """All that the code does, less what depends on the rest of the file: calls on imported names compile otherwise."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    offsets = [each.offset for each in instructions]
    steps = []
    for each in instructions:
        operand = each.argval
        if each.opcode in _JUMPS:
            operand = bisect_left(offsets, operand)
        elif each.opcode in dis.hasconst:
            operand = _constant(code.co_consts[each.arg or 0])
        steps.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR").replace("_BORROW", ""), operand))
    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    signature = code.co_varnames, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return steps, handlers, signature, code.co_flags & ~_SCOPE_FLAGS


def _constant(value: Any) -> Any:
    """Tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, CodeType):
        return _fingerprint(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, str) and ".<locals>." in value:  # an inner function's name, which includes its scopes'
        return value.rpartition(".<locals>.")[2]
    return repr(value)
