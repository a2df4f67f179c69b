"""Runs a layer's own code on its real arguments, but hears of the calls that its modules' methods make.

Only those calls can be gaps. Each such method runs as a copy in which `f(x)` has become `intercept(f)(x)`.
"""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..hooks import CALL_IMPL
from ..recompiling import ast_lock, clone, definition_of, recompiled
from ..runtime.watching.calls import PATCH

_INTERCEPT = "_fastnorm_intercept"
_copies: WeakKeyDictionary[CodeType, CodeType | None] = WeakKeyDictionary()

Intercept = Callable[[Any], Any]  # gives what to call in a callee's place
ForwardOf = Callable[[nn.Module], Any]


def own_forward(module: nn.Module) -> Any:
    return type(module).forward


def intercepted(function: Any, intercept: Intercept) -> Any:
    """The function itself, if it has no source."""
    is_plain = type(function) is FunctionType and not hasattr(function, "_torchdynamo_orig_callable")
    if not is_plain or (code := _intercepting_code(function)) is None:
        return function
    wrapped = vars(function).get("__wrapped__")

    def on_call(callee: Any) -> Any:
        return intercepted(callee, intercept) if callee is wrapped else intercept(callee)

    return clone(function, code, {_INTERCEPT: CellType(on_call)})


def entered(callee: Any, intercept: Intercept, first_argument: Any, forward_of: ForwardOf = own_forward) -> Any:
    """What does the same as the callee, hooks aside, and intercepts its calls if it is a module or one's method."""
    if type(callee) is MethodType and is_method_of_module(callee.__func__, callee.__self__):
        return partial(intercepted(callee.__func__, intercept), callee.__self__)
    if is_method_of_module(callee, first_argument):
        return intercepted(callee, intercept)
    if is_container(callee) and _calls_own_forward(callee):
        return partial(intercepted(forward_of(callee), intercept), callee)
    return callee


def is_container(value: Any) -> bool:
    """A module without children is a gap as a whole, or not at all."""
    return isinstance(value, nn.Module) and bool(value._modules)


def is_method_of_module(function: Any, owner: Any) -> bool:
    if type(function) is not FunctionType or not is_container(owner):
        return False
    bases = [base for base in type(owner).__mro__ if base is not nn.Module]
    return any(vars(base).get(function.__name__) is function for base in bases)


def is_builtin(callee: Any) -> bool:
    """These are never gaps. Some, such as `super`, look at their caller's frame, so they must be called directly."""
    return type(callee) is BuiltinFunctionType or (type(callee) is type and callee.__module__ == "builtins")


def identity_of(callee: Any) -> int:
    """The same for each call of one module or one function, though a method is bound anew each time."""
    return id(callee.__func__ if type(callee) is MethodType else callee)


def _calls_own_forward(module: nn.Module) -> bool:
    state, cls = vars(module), type(module)
    is_own = "forward" not in state and (
        "_call_impl" not in state or (PATCH in state and "_call_impl" not in state.copy())
    )
    is_usual = cls.__call__ is nn.Module._wrapped_call_impl and cls._call_impl is CALL_IMPL
    is_usual = is_usual and type(inspect.getattr_static(cls, "forward")) is FunctionType
    return is_own and is_usual and module._compiled_call_impl is None


def _intercepting_code(function: FunctionType) -> CodeType | None:
    code = function.__code__
    if not {"locals", "vars", "eval", "exec"}.isdisjoint(code.co_names):  # they would see our variable
        return None
    if code not in _copies:
        with ast_lock:
            definition = definition_of(code, function.__globals__)
            _copies[code] = definition and recompiled(definition, _intercepting(definition.tree), [_INTERCEPT])
    return _copies[code]


def _intercepting(definition: ast.FunctionDef) -> ast.FunctionDef:
    changed = copy.deepcopy(definition)
    nodes: list[ast.AST] = [*changed.body]
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            intercept = ast.copy_location(ast.Name(_INTERCEPT, ast.Load()), node.func)
            node.func = ast.copy_location(ast.Call(intercept, [node.func], []), node.func)
    return changed
