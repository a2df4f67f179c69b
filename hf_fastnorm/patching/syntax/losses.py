"""Finds the calls in a function that may be a cross-entropy. Only the call itself shows whether one is."""

from __future__ import annotations

import ast
from collections.abc import Collection

from .adds import SCOPES

LOSS = "_fastnorm_loss"  # the site that they all go through
LOSS_FUNCTION, LOSS_CLASS = "cross_entropy", "CrossEntropyLoss"


def redirect_losses(function: ast.FunctionDef, receiver: str, attributes: Collection[str]) -> bool:
    """Rewrites the function in place. `attributes` are those of the module that hold a loss."""
    redirector = _Redirector(receiver, {f"{receiver}.{name}" for name in attributes} | _holding_a_loss(function))
    for statement in function.body:
        redirector.visit(statement)
    return redirector.has_found


def _holding_a_loss(function: ast.FunctionDef) -> set[str]:
    assignments = (each for each in ast.walk(function) if isinstance(each, ast.Assign) and _makes_a_loss(each.value))
    return {ast.unparse(target) for each in assignments for target in each.targets}


def _makes_a_loss(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and _last_name(node.func) == LOSS_CLASS


def _last_name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


class _Redirector(ast.NodeVisitor):
    def __init__(self, receiver: str, holders: set[str]) -> None:
        self._receiver, self._holders, self.has_found = receiver, holders, False

    def visit(self, node: ast.AST) -> None:
        if not isinstance(node, SCOPES):
            self.generic_visit(node)
        if isinstance(node, ast.Call) and self._is_loss(node.func):
            node.args[:0] = [ast.Name(self._receiver, ast.Load()), node.func]
            node.func = ast.copy_location(ast.Name(LOSS, ast.Load()), node.func)
            self.has_found = True

    def _is_loss(self, callee: ast.expr) -> bool:
        name = _last_name(callee)
        return name == LOSS_FUNCTION or _makes_a_loss(callee) or (bool(name) and ast.unparse(callee) in self._holders)
