"""Finds residual adds that feed a norm in a function's syntax tree, and joins each pair into one call.

    self.N(a + b)                      ->  FUSED(a, b, self.N, False)

    h = a + b                              NORMED, h = FUSED(a, b, self.N, True)
    alias = h                          ->  alias = h
    ... self.N(h) ...                      ... NORMED ...

Nothing that could have an effect may lie between the add and the norm, and neither leaves its function.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from ...recompiling import copied

FUSED, NORMED = "_fastnorm_add_norm", "_fastnorm_normed"

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_INERT = (ast.Name, ast.Attribute, ast.Constant, ast.expr_context, ast.keyword)
_CONDITIONS = (*_INERT, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not)


def fuse_adds(function: ast.FunctionDef, receiver: str, norms: Collection[str]) -> bool:
    """Rewrites the function in place, for the norms that are these attributes of `self`. Says if it did."""
    fuser = _Fuser(receiver, norms)
    function.body = [fuser.visit(statement) for statement in fuser.block(function.body)]
    ast.fix_missing_locations(function)
    return fuser.count > 0


def _sum_target(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(op=ast.Add())):
            return name
    return None


def _adds_names(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(value=ast.BinOp(left=ast.Name(), right=ast.Name())):
            return True
    return False


def _sets_unrelated_constant(statement: ast.stmt, other: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
            return all(getattr(node, "id", None) != name for node in ast.walk(other))
    return False


def _evaluation_order(node: ast.AST) -> Iterator[ast.AST]:
    """Nodes as they finish. Stops at the first whose parts might not all run, or not in this order."""
    if isinstance(node, ast.Call | ast.BinOp | ast.Attribute | ast.keyword | ast.Tuple):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.operator):
                yield from _evaluation_order(child)
    yield node


class _Fuser(ast.NodeTransformer):
    def __init__(self, receiver: str, norms: Collection[str]) -> None:
        self.count = 0
        self._receiver, self._norms = receiver, norms

    def _norm_argument(self, node: ast.AST) -> ast.expr | None:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=attribute), args=[argument], keywords=[]):
                if owner == self._receiver and attribute in self._norms:
                    return argument
        return None

    def _fused_call(self, addition: ast.expr, call: ast.Call, keeps_sum: bool) -> ast.expr:
        assert isinstance(addition, ast.BinOp)
        self.count += 1
        arguments = [addition.left, addition.right, call.func, ast.Constant(keeps_sum)]
        return ast.copy_location(ast.Call(ast.Name(FUSED, ast.Load()), arguments, []), addition)

    def visit(self, node: ast.AST) -> ast.stmt:
        """The one-expression form."""
        if isinstance(node, SCOPES):
            return node  # type: ignore[return-value]
        self.generic_visit(node)
        argument = self._norm_argument(node)
        if isinstance(node, ast.Call) and isinstance(argument, ast.BinOp) and isinstance(argument.op, ast.Add):
            node = self._fused_call(argument, node, False)
        return node  # type: ignore[return-value]

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """The form with a name for the sum."""
        statements, done = list(statements), []
        while statements:
            statement = statements.pop(0)
            name = _sum_target(statement)
            if name and (length := self._distance_to_norm(name, statements)):
                done += self._join(statement, name, statements[:length])
                # The norm's statement may be the next add.
                statements[:length] = [done.pop(), ast.Delete([ast.Name(NORMED, ast.Del())])]
                if _sum_target(statements[0]):
                    del statements[1]
            elif statements and _adds_names(statement) and _sets_unrelated_constant(statements[0], statement):
                done.append(statements[0])  # out of the way
                statements[0] = statement
            elif name and statements and _adds_names(statement) and self._can_sink(name, statements[0], statements[1:]):
                branching = statements[0]
                assert isinstance(branching, ast.If)
                branching.body.insert(0, statement)
                branching.orelse.insert(0, copied(statement))
            else:
                if isinstance(statement, ast.If):
                    self._pull_into_branches(statement, statements)
                for field in (
                    ("body", "orelse") if isinstance(statement, ast.If | ast.For | ast.While | ast.With) else ()
                ):
                    if hasattr(statement, field):
                        setattr(statement, field, self.block(getattr(statement, field)))
                done.append(statement)
        return done

    def _distance_to_norm(self, name: str, following: list[ast.stmt]) -> int | None:
        """How many statements it takes, all but the last of them aliases, until a norm reads `name`."""
        holders = {name}
        for index, statement in enumerate(following):
            match statement:
                case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Name(id=source)) if (
                    source in holders and alias != self._receiver
                ):
                    holders.add(alias)
                case _:
                    return index + 1 if self._leading_norm_call(statement, holders) else None
        return None

    def _leading_norm_call(self, statement: ast.stmt, holders: Collection[str]) -> ast.Call | None:
        if isinstance(statement, ast.Assign | ast.Return) and statement.value is not None:
            for node in _evaluation_order(statement.value):
                argument = self._norm_argument(node)
                if isinstance(node, ast.Call) and isinstance(argument, ast.Name) and argument.id in holders:
                    return node
                if not isinstance(node, _INERT):
                    break
        return None

    def _join(self, addition: ast.stmt, name: str, following: list[ast.stmt]) -> list[ast.stmt]:
        assert isinstance(addition, ast.Assign)
        *aliases, user = following
        holders = {name} | {node.id for alias in aliases for node in ast.walk(alias) if isinstance(node, ast.Name)}
        call = self._leading_norm_call(user, holders)
        assert call is not None
        overwrites_sum = isinstance(user, ast.Assign) and ast.unparse(user.targets[0]) == name
        keeps_sum = bool(aliases) or not overwrites_sum or user.value is not call  # type: ignore[attr-defined]

        normed = ast.Name(NORMED, ast.Store())
        targets = ast.Tuple([normed, ast.Name(name, ast.Store())], ast.Store()) if keeps_sum else normed
        fused = ast.copy_location(ast.Assign([targets], self._fused_call(addition.value, call, keeps_sum)), addition)
        return [fused, *aliases, copied(user, {id(call): ast.copy_location(ast.Name(NORMED, ast.Load()), call)})]

    def _can_sink(self, name: str, statement: ast.stmt, following: list[ast.stmt]) -> bool:
        """Whether `name = a + b` should move into both branches of the `if` after it, as in GPT-2.

        The test then runs before the add, so it must have no effect and must not read the sum.
        """
        if not isinstance(statement, ast.If):
            return False
        nodes = list(ast.walk(statement.test))
        independent = all(isinstance(node, _CONDITIONS) and getattr(node, "id", None) != name for node in nodes)
        return independent and any(
            self._distance_to_norm(name, branch + following) for branch in (statement.body, statement.orelse)
        )

    def _pull_into_branches(self, branching: ast.If, following: list[ast.stmt]) -> None:
        """If a branch ends in an add whose norm follows the `if`, both branches get a copy of the way there."""
        names = [_sum_target(branch[-1]) for branch in (branching.body, branching.orelse) if branch]
        length = max((self._distance_to_norm(name, following) or 0 for name in names if name), default=0)
        branching.body += following[:length]
        branching.orelse += copied(following[:length])
        del following[:length]
