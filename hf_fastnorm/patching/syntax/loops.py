"""Finds the loops that do nothing but hand one layer's result to the next, so that nothing can see it in between.

for layer in self.layers:                  if LOOP.suits(self.layers, hidden, reads):
    hidden = layer(hidden, mask)               for layer in self.layers:
                                    ->             hidden = LOOP.call(layer, hidden, mask)
                                               hidden = LOOP.finish(hidden)
                                           else: the loop as it was

A layer's other arguments are then evaluated before the layer before it has finished. So they may only read values, and
`reads` lets the site check that no property or `__getitem__` of the user's runs for that.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .outline import Scope
from .trees import copied

LOOP = "_fastnorm_loop"


class _Read(NamedTuple):
    variable: str | None  # None for anything that is more than a read
    attributes: tuple[str, ...] = ()
    is_indexed: bool = False


def join_loops(function: ast.FunctionDef, scope: Scope, lists: Collection[str]) -> bool:
    """Rewrites the function in place. Only its outermost loops count: a handler around one could see the variable."""
    has_found = False
    for at, loop in enumerate(function.body):
        if isinstance(loop, ast.For) and (layers := _layers(loop, scope, lists)):
            function.body[at] = _with_joined_twin(loop, layers, scope) or loop
            has_found |= function.body[at] is not loop
    return has_found


def _layers(loop: ast.For, scope: Scope, lists: Collection[str]) -> ast.expr | None:
    """`self.layers`, if the loop goes through that or a slice of it, with `enumerate` or without."""
    source = loop.iter
    match source:
        case ast.Call(ast.Name("enumerate"), [inner], []) if "enumerate" not in scope.variables:
            source = inner
    match source:
        case ast.Subscript(whole, ast.Slice()):
            source = whole
    match source:
        case ast.Attribute(ast.Name(scope.receiver), name) if name in lists:
            return source
    return None


def _with_joined_twin(loop: ast.For, layers: ast.expr, scope: Scope) -> ast.stmt | None:
    *indices, layer = map(ast.unparse, loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target])
    match loop.body:
        case [ast.Assign([ast.Name(hidden)], ast.Call(ast.Name(callee), [ast.Name(first), *others], keywords))]:
            reads = dict.fromkeys(read for each in (*others, *keywords) for read in _reads(each))
        case _:
            return None
    if loop.orelse or (callee, first) != (layer, hidden) or not all(map(str.isidentifier, indices)):
        return None
    if hidden not in scope.variables or hidden in (*scope.captured, *indices, layer):
        return None
    checked = [each for each in reads if each.attributes or each.is_indexed]
    if any(each.variable in (None, hidden) for each in reads) or any(each.variable in indices for each in checked):
        return None

    twin = copied(loop)
    call = next(each for each in ast.walk(twin.body[0]) if isinstance(each, ast.Call))
    call.func, call.args = _parsed(f"{LOOP}.call", call.func).value, [call.func, *call.args]
    each_layer = f"{LOOP}.EACH_LAYER"
    listed = ", ".join(f"({each_layer if name == layer else name}, {rest[0]}, {rest[1]})" for name, *rest in checked)
    suits = _parsed(f"{LOOP}.suits({ast.unparse(layers)}, {hidden}, [{listed}])", loop.iter).value
    finish = _parsed(f"{hidden} = {LOOP}.finish({hidden})", call)
    return ast.copy_location(ast.If(suits, [twin, finish], [loop]), loop)


def _reads(node: ast.AST | None, attributes: tuple[str, ...] = (), is_indexed: bool = False) -> Iterator[_Read]:
    is_alone = not (attributes or is_indexed)
    match node:
        case ast.Name(name):
            yield _Read(name, attributes, is_indexed)
        case ast.Attribute(owner, name):
            yield from _reads(owner, (name, *attributes), is_indexed)
        case ast.keyword(name, value):
            yield from _reads(value, is_indexed=name is None)
        case ast.Subscript(holder, index) if is_alone:
            yield from (*_reads(holder, is_indexed=True), *_reads(index))
        case ast.Tuple(parts) if is_alone:
            yield from (read for each in parts for read in _reads(each))
        case ast.Slice(lower, upper, step):
            yield from (*_reads(lower), *_reads(upper), *_reads(step))
        case ast.Constant() | None if is_alone:
            pass
        case _:
            yield _Read(None)


def _parsed(statement: str, place: ast.AST) -> Any:
    """Errors and tracebacks point at `place`."""
    (parsed,) = ast.parse(statement).body
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed
