"""Finds the places in a function that may be regions, by their syntax. Only a trace says what they compute."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from ...recompiling import copied
from .adds import FUSED, SCOPES, fuse_adds
from .losses import LOSS, LOSS_CLASS, LOSS_FUNCTION, redirect_losses
from .outline import Context, Grammar, Outlined, Outliner, dotted_root, sharing_in

ROTARY_NAME = re.compile(r"(?<![a-z])(rotary|m?rope|rot)(?![a-z])")
ACTIVATION_NAME = re.compile(r"elu|silu|swish|mish|sigmoid|tanh|softplus|(?<![a-z])erf$", re.IGNORECASE)

_CLAMPS_AND_CASTS = (
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "square",
    "pow",
    "float",
    "to",
    "type_as",
    "sigmoid",
    "tanh",
)
_READ_ANY_VARIABLE = {"locals", "vars", "eval", "exec"}
_REORDERINGS = ("transpose", "permute", "contiguous")


class Targets(NamedTuple):
    """What to look for in a module's `forward`. The sets name attributes of the module."""

    norms: frozenset[str] = frozenset()
    adds_before: bool = False  # residual adds that feed one of the norms
    adds_after: bool = False  # and those that a norm feeds
    activations: frozenset[str] | None = None  # None: do not look for activations at all
    rotary_methods: frozenset[str] | None = None  # None: nor for rotary functions
    passing: frozenset[str] = frozenset()  # modules that may return their input, or a view of it
    losses: frozenset[str] | None = None  # those that hold a loss function. None: do not look for losses at all


class Lifted(NamedTuple):
    kind: str  # "activation", "norm" (with the add after it) or "rotary" (with the norms before it)
    definition: ast.FunctionDef
    calls: tuple[str, ...]  # the attributes of the module that it calls
    inner: str | None  # the name of the site that it ends with, if it does
    overtaking: tuple[
        tuple[str, ...], ...
    ]  # callees that run ahead of it, as dotted names. The module's start with "".


class Found(NamedTuple):
    """By the names under which the rewritten code calls them."""

    adds: bool  # FUSED
    rotaries: dict[str, str]  # with the name of the function
    lifted: dict[str, Lifted]
    losses: bool = False  # LOSS

    @property
    def names(self) -> list[str]:
        return [*[FUSED] * self.adds, *self.rotaries, *self.lifted, *[LOSS] * self.losses]


def narrowed(targets: Targets, code: CodeType) -> Targets | None:
    """Less what the code's names rule out, which saves reading and searching its source. None if nothing is left."""
    names = {*code.co_names}
    if not names & targets.norms:
        targets = targets._replace(norms=frozenset(), adds_before=False, adds_after=False)
    if not names & (targets.activations or set()) and not any(map(ACTIVATION_NAME.search, names)):
        targets = targets._replace(activations=None)
    if not any(map(ROTARY_NAME.search, names)):
        targets = targets._replace(rotary_methods=None)
    if not names & {LOSS_FUNCTION, LOSS_CLASS, *(targets.losses or ())}:
        targets = targets._replace(losses=None)
    return None if targets._replace(norms=frozenset()) == Targets() else targets


def find_regions(function: ast.FunctionDef, code: CodeType, targets: Targets) -> Found:
    """Rewrites the function in place."""
    positional = [*function.args.posonlyargs, *function.args.args]
    stored = {
        each.id for each in ast.walk(function) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)
    }
    if not positional or positional[0].arg in stored or _READ_ANY_VARIABLE & {*code.co_names}:
        return Found(False, {}, {})
    captured = {*code.co_cellvars, *code.co_freevars}
    receiver, variables = positional[0].arg, _Variables({*code.co_varnames, *captured})
    passing = {f"{receiver}.{name}" for name in targets.passing}
    finder = _Finder(
        targets, Context(receiver, variables, captured, passing, [*sharing_in(function, receiver, passing)])
    )

    if targets.activations is not None:
        function.body = finder.block(function.body, [], finder.activation)
    if targets.rotary_methods is not None and targets.norms:
        function.body = finder.block(function.body, [], finder.norms_and_rotary)
    adds = targets.adds_before and fuse_adds(function, receiver, targets.norms)
    if targets.adds_after:
        function.body = finder.block(function.body, [], finder.norm_and_add)
    if targets.rotary_methods is not None:
        function.body = [finder.visit(statement) for statement in function.body]
    losses = targets.losses is not None and redirect_losses(function, receiver, targets.losses)
    ast.fix_missing_locations(function)
    return Found(adds, finder.rotaries, finder.lifted, losses)


class _Variables(set[str]):
    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or str(name).startswith("_fastnorm")


class _Candidate(NamedTuple):
    kind: str
    root: ast.expr
    outlined: Outlined
    function: ast.expr | None = None  # that the root calls
    inner: str | None = None


Look = Callable[[Sequence[ast.stmt], Sequence[ast.stmt]], _Candidate | None]


class _Finder(ast.NodeTransformer):
    def __init__(self, targets: Targets, scope: Context) -> None:
        self._targets, self._scope = targets, scope
        self.rotaries: dict[str, str] = {}
        self.lifted: dict[str, Lifted] = {}

    def block(self, statements: list[ast.stmt], following: list[ast.stmt], look: Look) -> list[ast.stmt]:
        """From the end, so that a region takes in all that feeds it. Loops and `try` are left as they are."""
        waiting, done = list(statements), list[ast.stmt]()
        while waiting:
            last, later = waiting[-1], done + following
            if isinstance(last, ast.Assign | ast.Return) and last.value and (found := look(waiting, later)):
                start = found.outlined.start
                done[:0] = self._replaced(waiting[start:], found)
                del waiting[start:]
                continue
            if isinstance(last, ast.If):
                last.body, last.orelse = self.block(last.body, later, look), self.block(last.orelse, later, look)
            done.insert(0, waiting.pop())
        return done

    def _replaced(self, statements: list[ast.stmt], found: _Candidate) -> list[ast.stmt]:
        outlined, name = found.outlined, f"_fastnorm_site{len(self.lifted)}"
        called = (node.func for node in outlined.operations if isinstance(node, ast.Call))
        given = found.root.args[2:3] if found.inner == FUSED and isinstance(found.root, ast.Call) else []
        attributes = tuple(filter(None, map(self._attribute, (*called, *given))))
        dotted = (ast.unparse(each).split(".") for each in outlined.overtaking)
        overtaking = [("" if root == self._scope.receiver else root, *rest) for root, *rest in dotted]
        self.lifted[name] = Lifted(found.kind, outlined.definition, attributes, found.inner, tuple(overtaking))

        def call(function: ast.expr, *arguments: ast.expr) -> ast.expr:
            receiver = ast.Name(self._scope.receiver, ast.Load())
            return ast.copy_location(ast.Call(function, [receiver, *copied(arguments)], []), found.root)

        site = ast.Name(name, ast.Load())
        replacement = call(site, found.function or ast.Constant(None), *outlined.leaves)
        replaced = found.root
        if found.kind == "activation" and (projection := self._call_of_child_on(found.root, statements[-1])):
            replaced = projection
            replacement = call(ast.Attribute(site, "project", ast.Load()), projection.func, replacement)
        fused = [*outlined.prelude, copied(statements[-1], {id(replaced): replacement})]
        if outlined.temporaries and not isinstance(statements[-1], ast.Return):
            fused.append(ast.Delete([ast.Name(each, ast.Del()) for each in outlined.temporaries]))
        if not outlined.waits and found.kind != "rotary":  # which is fused only without gradients
            return fused
        test = call(ast.Attribute(site, "may_wait", ast.Load()), *outlined.callees)
        return [ast.copy_location(ast.If(test, fused, statements), statements[0])]

    def _call_of_child_on(self, argument: ast.expr, statement: ast.stmt) -> ast.Call | None:
        calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call) and self._attribute(each.func))
        return next((each for each in calls if each.args == [argument] and not each.keywords), None)

    def _attribute(self, node: ast.expr) -> str | None:
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner == self._scope.receiver:
                return name
        return None

    def _is_norm(self, node: ast.expr) -> bool:
        return self._attribute(node) in self._targets.norms

    def _is_activation(self, node: ast.expr) -> bool:
        if dotted_root(node) == self._scope.receiver:
            return self._attribute(node) in (self._targets.activations or ())
        return bool(ACTIVATION_NAME.search(ast.unparse(node).rpartition(".")[2]))

    def activation(self, statements: Sequence[ast.stmt], following: Sequence[ast.stmt]) -> _Candidate | None:
        """An activation and a product, with the arithmetic and the clamps around them."""
        outliner = Outliner(Grammar(self._is_activation, _CLAMPS_AND_CASTS, arithmetic=True), self._scope)
        for root in _always_evaluated(statements[-1]):
            parts = outliner.parts(root)
            if parts and (outlined := outliner.outline(statements, root, parts, following)):
                names = [getattr(getattr(each, "func", None), "attr", "") for each in outlined.operations]
                activates = outlined.callees or any(map(ACTIVATION_NAME.search, names))
                multiplies = any(isinstance(getattr(each, "op", None), ast.Mult) for each in outlined.operations)
                if activates and (multiplies or {"square", "pow"} & {*names}):
                    return _Candidate("activation", root, outlined)
        return None

    def norm_and_add(self, statements: Sequence[ast.stmt], following: Sequence[ast.stmt]) -> _Candidate | None:
        """A norm whose result is only added to something. The sum may go on into another norm."""
        outliner = Outliner(Grammar(self._is_norm), self._scope)
        match root := getattr(statements[-1], "value", None):
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                operands, function, inner = [left, right], None, None
            case ast.Call(func=ast.Name(id=name) as function, args=[left, right, *_]) if name == FUSED:
                operands, inner = [left, right], FUSED
            case _:
                return None
        outlined = outliner.outline(statements, root, operands, following)
        return _Candidate("norm", root, outlined, function, inner) if outlined and outlined.callees else None

    def norms_and_rotary(self, statements: Sequence[ast.stmt], following: Sequence[ast.stmt]) -> _Candidate | None:
        root = getattr(statements[-1], "value", None)
        if not isinstance(root, ast.Call) or (inner := self._rotary_site(root)) is None:
            return None
        operands = [*root.args, *(each.value for each in root.keywords)]
        if any(isinstance(each, ast.Starred) for each in operands):
            return None
        outlined = Outliner(Grammar(self._is_norm, _REORDERINGS), self._scope).outline(
            statements, root, operands, following
        )
        return _Candidate("rotary", root, outlined, root.func, inner) if outlined and outlined.callees else None

    def _rotary_site(self, call: ast.Call) -> str | None:
        if isinstance(call.func, ast.Name) and call.func.id not in self._scope.variables:
            function = call.func.id
        elif (function := self._attribute(call.func) or "") not in (self._targets.rotary_methods or ()):
            return None
        if not ROTARY_NAME.search(function) or len(call.args) + len(call.keywords) < 2:
            return None
        self.rotaries[name := f"_fastnorm_rotary{call.lineno}_{call.col_offset}"] = function
        return name

    def visit(self, node: ast.AST) -> ast.stmt:
        """Sends each call of a rotary function through its site."""
        if not isinstance(node, SCOPES):
            self.generic_visit(node)
        if isinstance(node, ast.Call) and (site := self._rotary_site(node)):
            node.args[:0] = [ast.Name(self._scope.receiver, ast.Load()), node.func]
            node.func = ast.copy_location(ast.Name(site, ast.Load()), node.func)
        return node  # type: ignore[return-value]


def _always_evaluated(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions of a statement, the outermost first, but not those in its conditions, loops or targets."""
    if isinstance(node, ast.Assign | ast.Return | ast.keyword | ast.Attribute) and node.value is not None:
        yield from _always_evaluated(node.value)
    elif isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Tuple):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _always_evaluated(child)
