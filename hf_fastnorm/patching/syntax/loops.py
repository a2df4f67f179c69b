"""Finds the loops that do nothing but hand one layer's result to the next, so that nothing can see it in between.

for layer in self.layers:                    if LOOP.suits(self.layers, hidden):
    hidden = layer(hidden, mask)                 for layer in self.layers:
                                      ->             hidden = LOOP.call(layer, hidden, mask)
                                                 hidden = LOOP.finish(hidden)
                                             else: the loop as it was
"""

from __future__ import annotations

import ast
from collections.abc import Collection

from .outline import Scope
from .trees import copied

LOOP = "_fastnorm_loop"

# All that the layers' other arguments may be made of. They are evaluated before the layer before has finished.
_READS = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Starred, ast.keyword),
    *(ast.IfExp, ast.Compare, ast.BinOp, ast.UnaryOp, ast.cmpop, ast.operator, ast.unaryop, ast.Load),
)


def join_loops(function: ast.FunctionDef, scope: Scope, lists: Collection[str]) -> bool:
    """Rewrites the function in place. Only its outermost loops count: a handler around one could see the variable."""
    has_found = False
    for at, loop in enumerate(function.body):
        if isinstance(loop, ast.For) and (layers := _layers(loop, scope, lists)) and (hidden := _hidden(loop, scope)):
            function.body[at], has_found = _with_joined_twin(loop, layers, hidden), True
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


def _hidden(loop: ast.For, scope: Scope) -> str | None:
    """The variable that is handed on."""
    targets = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
    match loop.body:
        case [ast.Assign([ast.Name(hidden)], ast.Call(ast.Name(layer), [ast.Name(first), *others], keywords))]:
            parts = [each for argument in (*others, *keywords) for each in ast.walk(argument)]
            is_mentioned = any(isinstance(each, ast.Name) and each.id == hidden for each in (*parts, *targets))
            is_private = hidden in scope.variables and hidden not in scope.captured and not is_mentioned
            is_plain = all(isinstance(each, _READS) for each in parts) and not loop.orelse
            has_names = all(isinstance(each, ast.Name) for each in targets) and ast.unparse(targets[-1]) == layer
            return hidden if first == hidden and is_private and is_plain and has_names else None
    return None


def _with_joined_twin(loop: ast.For, layers: ast.expr, hidden: str) -> ast.If:
    def site_call(method: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Attribute(ast.Name(LOOP, ast.Load()), method, ast.Load()), [*arguments], [])

    twin = copied(loop)
    call = next(each for each in ast.walk(twin.body[0]) if isinstance(each, ast.Call))
    call.func, call.args = ast.copy_location(site_call("call").func, call.func), [call.func, *call.args]
    finish = ast.Assign([ast.Name(hidden, ast.Store())], site_call("finish", ast.Name(hidden, ast.Load())))
    suits = site_call("suits", copied(layers), ast.Name(hidden, ast.Load()))
    return ast.copy_location(ast.If(suits, [twin, ast.copy_location(finish, loop.body[0])], [loop]), loop)
