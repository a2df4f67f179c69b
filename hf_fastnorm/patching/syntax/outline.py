"""Lifts an expression, with the assignments that only feed it, out of a function and into one of its own.

    gate = self.act(self.gate_proj(x))             if SITE.may_wait(self, self.act):
    y = self.down_proj(gate * self.up_proj(x))         T0 = self.gate_proj(x)
                                             ->        y = self.down_proj(SITE(self, None, T0, self.up_proj(x)))
    def region(self, inner, a0, a1):                   del T0
        v0 = self.act(a0)                          else:
        return v0 * a1                                 (the two statements as they were)

What is lifted is "light": arithmetic, and the calls that a `Grammar` names. All else is a "leaf", which stays where it
is and becomes an argument. Where a light call would now run after a leaf that it used to precede, it may wait only if
it has no effects, and if the calls that overtake it are known to change nothing. Both are asked each time.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...recompiling import copied

INNER = "_fastnorm_inner"  # the parameter for a function that the region ends by calling

_INERT = (ast.Name, ast.Attribute, ast.Constant, ast.Tuple, ast.expr_context, ast.operator, ast.keyword)
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_TORCH = ("torch", "F", "nn", "functional")
_METADATA = ("shape", "size", "ndim", "dim", "dtype", "device")
_TENSOR_METHODS = {name for name in dir(Tensor) if "hook" not in name} - {"backward"}


class Grammar(NamedTuple):
    is_callee: Callable[[ast.expr], bool]  # whether a call of this on one tensor is light, as an activation's is
    methods: Collection[str] = ()  # light as `x.name(...)` and as `torch.name(x, ...)`
    arithmetic: bool = False


class Context(NamedTuple):
    receiver: str  # the name of `self`
    variables: Collection[str]  # all others are globals
    captured: Collection[str]  # by inner functions, which may read them at any time
    passing: Collection[str]  # callees, such as `self.dropout`, that may return their argument
    sharing: Collection[tuple[int, set[str]]]  # see `sharing_in`


class Outlined(NamedTuple):
    definition: ast.FunctionDef  # takes the receiver, INNER, and the leaves
    start: int  # the first statement that it takes from
    prelude: list[ast.stmt]  # in place of the statements from there to the root's
    leaves: list[ast.expr]
    temporaries: list[str]
    callees: list[ast.expr]
    operations: list[ast.expr]
    waits: bool  # a light call now runs after something that may have effects
    overtaking: list[ast.expr]  # what is called meanwhile: globals, and attributes of the receiver


def dotted_root(node: ast.AST) -> str | None:
    """For `a.b.c`, the name `a`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def is_inert(node: ast.AST) -> bool:
    return all(isinstance(each, (*_INERT, ast.Assign)) for each in ast.walk(node))


def sharing_in(function: ast.FunctionDef, receiver: str, passing: Collection[str]) -> Iterator[tuple[int, set[str]]]:
    """Lines with assignments like `a = b` and `a, b = c.chunk(2)`, with the variables that may now share memory."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            values = node.value.elts if isinstance(node.value, ast.Tuple | ast.List) else [node.value]
            if sources := _viewed_variables(values, passing) - {receiver, *_TORCH}:
                yield node.lineno, sources | _bound(node)


class Outliner:
    def __init__(self, grammar: Grammar, scope: Context) -> None:
        self._grammar, self._scope, self.receiver = grammar, scope, scope.receiver
        self.passing = scope.passing

    def parts(self, node: ast.expr) -> list[ast.expr] | None:
        """The operands of a light operation, in the order of their evaluation. None for anything else."""
        grammar = self._grammar
        match node:
            case ast.BinOp(left=left, op=op, right=right) if grammar.arithmetic and isinstance(op, _ARITHMETIC):
                return [left, right]
            case ast.UnaryOp(op=ast.USub(), operand=operand) if grammar.arithmetic or is_inert(operand):
                return [operand]
            case ast.Call(func=callee, args=[argument], keywords=[]) if self.is_callee(callee):
                return None if isinstance(argument, ast.Starred) else [argument]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in grammar.methods:
                if any(isinstance(each, ast.Starred) for each in node.args) or not all(k.arg for k in node.keywords):
                    return None
                receiver = [] if self.is_fixed(owner) else [owner]
                if receiver or dotted_root(owner) in _TORCH:
                    return [*receiver, *node.args, *(each.value for each in node.keywords)]
        return None

    def assigned_parts(self, statement: ast.stmt) -> list[ast.expr] | None:
        """As `parts`, for the value of an assignment. With arithmetic, `gate, up = both.chunk(2, -1)` is light too."""
        match statement:
            case ast.Assign(targets=[ast.Name()], value=value):
                return self.parts(value)
            case ast.Assign(
                targets=[ast.Tuple(elts=[ast.Name(), ast.Name()])],
                value=ast.Call(func=ast.Attribute(value=whole, attr="chunk")) as call,
            ) if self._grammar.arithmetic and not self.is_fixed(whole):
                given = [ast.unparse(each) for each in (*call.args, *call.keywords)]
                return [whole] if given in (["2", "-1"], ["2", "dim=-1"]) else None
        return None

    def is_callee(self, node: ast.expr) -> bool:
        return self.is_fixed(node) and self._grammar.is_callee(node)

    def is_fixed(self, node: ast.expr) -> bool:
        """Whether it is a constant, a global, or an attribute of `self`, which a lifted function could read too."""
        root = dotted_root(node)
        mangled = any(getattr(each, "attr", getattr(each, "id", "")).startswith("__") for each in ast.walk(node))
        is_outside = root is not None and (root == self._scope.receiver or root not in self._scope.variables)
        return isinstance(node, ast.Constant) or (is_outside and not mangled)

    def _leaves(self, nodes: Sequence[ast.expr]) -> Iterator[ast.expr]:
        for node in nodes:
            if (parts := self.parts(node)) is not None:
                yield from self._leaves(parts)
            elif not self.is_fixed(node):
                yield node

    def outline(
        self, statements: Sequence[ast.stmt], root: ast.expr, operands: list[ast.expr], following: Sequence[ast.stmt]
    ) -> Outlined | None:
        """`root` is in the last statement. `following` are those that may run after that, in order."""
        if any(isinstance(each, ast.NamedExpr) for each in ast.walk(statements[-1])):
            return None
        lifted = self._feeding(statements, root, operands, following)
        start, last = min(lifted, default=len(statements) - 1), len(statements) - 1
        staying = [each for index, each in enumerate(statements[start:last], start) if index not in lifted]
        sharing = [names for line, names in self._scope.sharing if line < statements[last].lineno]
        lifting = _Lifting(self, {name for each in staying for name in _bound(each)}, sharing)
        for index in range(start, last):
            statement = statements[index]
            if index in lifted and isinstance(statement, ast.Assign):
                lifting.lift_assignment(statement)
            else:
                lifting.keep(statement)
        lifting.is_early = False
        for each in _beside(statements[last], root):
            lifting.note(each)
        lifting.waits |= bool(lifted) and root is not getattr(statements[last], "value", None)
        definition = lifting.finish(root, operands)
        if lifting.is_unsafe:
            return None
        parts = lifting.prelude, lifting.leaves, lifting.temporaries, lifting.callees, lifting.operations
        return Outlined(definition, start, *parts, lifting.waits, lifting.overtaking)

    def _feeding(
        self, statements: Sequence[ast.stmt], root: ast.expr, operands: list[ast.expr], following: Sequence[ast.stmt]
    ) -> set[int]:
        """The earlier statements whose values only the root reads, or others of these."""
        *earlier, last = statements
        wanted, elsewhere = self._reads(operands)
        inside = {id(each) for each in ast.walk(root)}
        elsewhere |= {each.id for each in ast.walk(last) if _is_read(each) and id(each) not in inside}  # type: ignore[attr-defined]
        rebound, lifted = _bound(last), set()
        for index, statement in reversed(list(enumerate(earlier))):
            if not wanted or not _only_binds_names(statement):
                break
            stored = _bound(statement)
            operands = self.assigned_parts(statement) or []
            if (
                operands
                and stored <= wanted - elsewhere - {*self._scope.captured}
                and (isinstance(last, ast.Return) or all(_is_dead(name, following) for name in stored - rebound))
            ):
                lifted.add(index)
                now_wanted, now_elsewhere = self._reads(operands)
            else:
                now_wanted, now_elsewhere = set(), set(_names(statement, ast.Load))
            wanted, elsewhere = (wanted - stored) | now_wanted, (elsewhere - stored) | now_elsewhere
            rebound |= stored
        return lifted

    def _reads(self, nodes: Sequence[ast.expr]) -> tuple[set[str], set[str]]:
        """The variables that light code reads, and those that its other leaves read."""
        leaves = list(self._leaves(nodes))
        others = (name for each in leaves if not isinstance(each, ast.Name) for name in _names(each, ast.Load))
        return {each.id for each in leaves if isinstance(each, ast.Name)}, set(others)


class _Lifting:
    """Goes through the statements in order, and builds both the lifted function and what stays behind."""

    def __init__(self, outliner: Outliner, rebound: Collection[str], sharing: Collection[set[str]]) -> None:
        self._outliner, self._rebound, self._sharing = outliner, rebound, sharing
        self.prelude: list[ast.stmt] = []
        self.leaves: list[ast.expr] = []
        self.temporaries: list[str] = []
        self.callees: list[ast.expr] = []
        self.operations: list[ast.expr] = []
        self.overtaking: list[ast.expr] = []
        self.is_early, self.waits, self.is_unsafe = True, False, False
        self._body: list[ast.stmt] = []
        self._inside: dict[str, str] = {}  # what the lifted function calls each variable
        self._waiting: set[str] = set()  # variables whose tensors a light operation has yet to read
        self._consumed: set[str] = set()  # those that it reads as they are, and so sends gradients to

    def lift_assignment(self, statement: ast.Assign) -> None:
        value = self._operation(statement.value, self._outliner.assigned_parts(statement) or [])
        target = copied(statement.targets[0])
        for variable in (each for each in ast.walk(target) if isinstance(each, ast.Name)):
            name = self._inside[variable.id] = f"_fastnorm_value{len(self._body)}_{variable.id}"
            variable.id = name
        self._body.append(ast.copy_location(ast.Assign([target], value), statement))

    def keep(self, statement: ast.stmt) -> None:
        self.note(statement)
        self.prelude.append(copied(statement))
        for name in _bound(statement):
            self._inside.pop(name, None)

    def finish(self, root: ast.expr, operands: list[ast.expr]) -> ast.FunctionDef:
        result = self._operation(root, operands)
        if isinstance(result, ast.Call) and self._outliner.parts(root) is None:
            result.func = ast.Name(INNER, ast.Load())
        parameters = [self._outliner.receiver, INNER, *(f"_fastnorm_leaf{index}" for index in range(len(self.leaves)))]
        definition = ast.parse(f"def region({', '.join(parameters)}): pass").body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.body = [*self._body, ast.copy_location(ast.Return(result), root)]
        for node in (definition, *definition.args.args):
            ast.copy_location(node, definition.body[0])
        return ast.fix_missing_locations(definition)

    def _lift(self, node: ast.expr) -> ast.expr:
        if (parts := self._outliner.parts(node)) is not None:
            return self._operation(node, parts)
        # An attribute or a global is a leaf, since a later leaf might change it.
        if isinstance(node, ast.Constant):
            return copied(node)
        if isinstance(node, ast.Name) and node.id in self._inside:
            return ast.copy_location(ast.Name(self._inside[node.id], ast.Load()), node)

        self.note(node)
        is_variable = isinstance(node, ast.Name) and not self._outliner.is_fixed(node)
        name, leaf = f"_fastnorm_leaf{len(self.leaves)}", copied(node)
        if self.is_early and not (is_variable and ast.unparse(node) not in self._rebound):
            self.temporaries.append(temporary := f"_fastnorm_held{node.lineno}_{node.col_offset}")
            self.prelude.append(ast.copy_location(ast.Assign([ast.Name(temporary, ast.Store())], leaf), node))
            leaf = ast.copy_location(ast.Name(temporary, ast.Load()), node)
        self.leaves.append(leaf)
        if is_variable:
            self._inside[ast.unparse(node)] = name
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _operation(self, node: ast.expr, parts: list[ast.expr]) -> ast.expr:
        replacements = {id(part): self._lift(part) for part in parts}
        self._waiting |= _viewed_variables(parts, self._outliner.passing) - {self._outliner.receiver, *_TORCH}
        self._consumed |= {part.id for part in parts if isinstance(part, ast.Name)}
        if not all(self._outliner.is_fixed(part) for part in parts):
            self.operations.append(node)
        if isinstance(node, ast.Call) and self._outliner.is_callee(node.func):
            self.callees.append(node.func)
        return copied(node, replacements)

    def note(self, staying: ast.AST) -> None:
        """It now runs ahead of the light operations so far, which matters if it uses a tensor of theirs.

        A call might change that tensor. Any use changes the order in which autograd adds up its gradients.
        """
        if self.operations and not is_inert(staying):
            self.waits = True
            used = list(_beyond_metadata(staying))
            at_risk = self._waiting if any(isinstance(each, ast.Call) for each in used) else self._consumed
            while more := {name for names in self._sharing if names & at_risk for name in names} - at_risk:
                at_risk = at_risk | more
            self.is_unsafe |= any(_is_read(each) and ast.unparse(each) in at_risk for each in used)
            self.is_unsafe |= _works_in_place(staying)
            for callee in (each.func for each in used if isinstance(each, ast.Call)):
                if self._outliner.is_fixed(callee):
                    self.overtaking.append(callee)
                else:  # only a tensor's method is known without looking at the callee
                    self.is_unsafe |= not (isinstance(callee, ast.Attribute) and callee.attr in _TENSOR_METHODS)


def _beside(node: ast.AST, root: ast.expr) -> Iterator[ast.AST]:
    """The parts of a statement that neither hold the root nor are part of it."""
    if root not in ast.walk(node):
        yield node
    elif node is not root:
        for child in ast.iter_child_nodes(node):
            yield from _beside(child, root)


def _is_metadata(node: ast.AST) -> bool:
    """As `x.shape` and `x.size(-1)` are."""
    return getattr(node.func if isinstance(node, ast.Call) else node, "attr", None) in _METADATA


def _beyond_metadata(node: ast.AST) -> Iterator[ast.AST]:
    if not _is_metadata(node) or any(isinstance(each, ast.Call) and not _is_metadata(each) for each in ast.walk(node)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _beyond_metadata(child)


def _viewed_variables(nodes: Sequence[ast.expr], passing: Collection[str]) -> set[str]:
    """Those whose memory the values may share: `x` for `x`, `x[0]`, `x.view(-1)` and `self.dropout(x)`."""
    found = set()
    for node in nodes:
        while isinstance(node, ast.Subscript | ast.Attribute | ast.Starred | ast.Call) and not _is_metadata(node):
            if not isinstance(node, ast.Call):
                node = node.value
            else:
                node = node.args[0] if passing and node.args and ast.unparse(node.func) in passing else node.func
        if isinstance(node, ast.Name):
            found.add(node.id)
    return found


def _works_in_place(node: ast.AST) -> bool:
    return any(
        getattr(each, "attr", "").endswith("_") or getattr(each, "arg", None) in ("out", "inplace")
        for each in ast.walk(node)
    )


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)


def _names(node: ast.AST, context: type[ast.expr_context]) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context))


def _bound(statement: ast.stmt) -> set[str]:
    """By an assignment's targets. A comprehension's variables are its own."""
    return {name for target in getattr(statement, "targets", ()) for name in _names(target, ast.Store)}


def _only_binds_names(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign) or any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement)):
        return False
    targets = (each for target in statement.targets for each in ast.walk(target))
    return all(isinstance(each, ast.Name | ast.Tuple | ast.Store) for each in targets)


def _is_dead(name: str, following: Sequence[ast.stmt]) -> bool:
    """Whether the variable is bound again, or the function ends, before anything could read it."""
    for statement in following:
        updates = (each.target for each in ast.walk(statement) if isinstance(each, ast.AugAssign))
        if any(getattr(each, "id", None) == name for each in (*filter(_is_read, ast.walk(statement)), *updates)):
            return False
        if isinstance(statement, ast.Return) or (_only_binds_names(statement) and name in _bound(statement)):
            return True
    return True
