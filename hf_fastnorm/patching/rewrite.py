"""Rebuilds a class's `forward` from its own source, with the residual adds fused."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import linecache
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from .fuse import FUSED, fuse_function


def rewritten(function: Any, norms: Collection[str], add_norm: Callable[..., Any]) -> FunctionType | None:
    """A copy of the function, in copies of its decorators' wrappers. None if nothing fuses, or it cannot be rebuilt."""
    if not isinstance(function, FunctionType):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not hasattr(function, "__wrapped__"):
        code = _fused_code(function, norms)
        return code and _clone(function, code, {**cells, FUSED: CellType(add_norm)})

    # Applying a decorator again could have effects, so its wrapper is copied around the new function instead.
    inner = rewritten(function.__wrapped__, norms, add_norm)
    holders = {name: CellType(inner) for name, cell in cells.items() if _holds(cell, function.__wrapped__)}
    if inner is None or not holders:
        return None
    wrapper = _clone(function, function.__code__, {**cells, **holders})
    vars(wrapper)["__wrapped__"] = inner
    return wrapper


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # empty
        return False


def _clone(function: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    clone = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(clone, name, getattr(function, name))
    vars(clone).update(vars(function))
    return clone


def _fused_code(function: FunctionType, norms: Collection[str]) -> CodeType | None:
    code = function.__code__
    if not any(name in norms for name in code.co_names):
        return None
    located = _locate(_parse("".join(linecache.getlines(code.co_filename, function.__globals__))), code)
    if located is None:
        return None
    owner, definition = located
    fused = copy.deepcopy(definition)
    if not fuse_function(fused, norms):
        return None
    try:
        # The file may have changed since it was imported.
        faithful = _fingerprint(_compile(owner, definition, code)) == _fingerprint(code)
        return _compile(owner, fused, code) if faithful else None
    except SyntaxError:
        return None


@lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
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


def _compile(owner: str, definition: ast.FunctionDef, like: CodeType) -> CodeType:
    """Compiles the definition with its own lines, in a scope with the same free variables and mangled names."""
    free = ", ".join(name for name in (FUSED, *like.co_freevars) if name != "__class__")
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


def _fingerprint(code: CodeType) -> list[Any]:
    """The instructions, less what depends on the rest of the file: calls on imported names compile differently."""
    steps: list[Any] = []
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            steps.append(_fingerprint(instruction.argval))
        elif instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG") and "<locals>" not in str(instruction.argval):
            name = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            steps.append((name, None if instruction.opcode in dis.hasjrel + dis.hasjabs else instruction.argval))
    return steps
