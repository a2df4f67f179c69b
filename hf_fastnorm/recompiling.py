"""Makes a changed copy of a function from its source, provided that the source is that of the running code."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import threading
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from functools import WRAPPER_ASSIGNMENTS, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

from .errors import raise_if_foreign

Tree = TypeVar("Tree")

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_SCOPE_FLAGS = 0x10 | 0x40 | 0x8000000  # CO_NESTED, CO_NOFREE, CO_METHOD: they tell where the code was defined
ast_lock = threading.RLock()  # in some releases of Python 3.11 and 3.12, `ast` is not safe in two threads at once


class Definition(NamedTuple):
    code: CodeType
    owner: str  # the name of the class that it stands in
    tree: ast.FunctionDef  # shared, so change a copy


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    linecache.checkcache(code.co_filename)
    located = _locate(_parse("".join(linecache.getlines(code.co_filename, namespace))), code)
    return located and Definition(code, *located)


def recompiled(definition: Definition, changed: ast.FunctionDef, added: Collection[str]) -> CodeType | None:
    """The changed code, with further free variables. None if the file has changed since it was imported."""
    code, owner, tree = definition
    try:
        if _fingerprint(_compile(owner, tree, code)) != _fingerprint(code):
            return None
        return _compile(owner, changed, code, added)
    except SyntaxError as error:
        raise_if_foreign(error)
        return None


def copied(tree: Tree, replacements: Mapping[int, ast.AST] = {}) -> Tree:
    """A node or a list of them. `replacements` go by the `id` of the node that they replace.

    `copy.deepcopy` would take a third of `patch_model`'s time.
    """
    made: Any = tree
    if isinstance(tree, list | tuple):
        made = [copied(each, replacements) for each in tree]
    elif id(tree) in replacements:
        made = replacements[id(tree)]
    elif isinstance(tree, ast.AST) and (tree._fields or tree._attributes):
        made = ast.AST.__new__(type(tree))
        vars(made).update(vars(tree))
        if not isinstance(tree, ast.Constant):
            vars(made).update({name: copied(each, replacements) for name, each in ast.iter_fields(tree)})
    return made


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def cells_holding(function: FunctionType, value: object) -> dict[str, CellType]:
    return {name: cell for name, cell in cells_of(function).items() if _holds(cell, value)}


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # empty
        return False


def clone(function: FunctionType, code: CodeType, new_cells: dict[str, CellType]) -> FunctionType:
    cells = cells_of(function) | new_cells
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", *WRAPPER_ASSIGNMENTS):  # these leave deferred annotations unevaluated
        setattr(made, name, getattr(function, name))
    vars(made).update(vars(function))
    return made


@lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise_if_foreign(error)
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
        code
        for code in nested_codes(compiled)
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno)
    )


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_codes(constant)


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
