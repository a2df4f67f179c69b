"""Records what a function computes as an expression, in a form where equal expressions give equal bits.

Views and widening casts change no value, so they vanish. Each operation is wrapped in the rounding that its
result's dtype implies. The operands of `add` and `mul` are a set, and the epsilon is a placeholder.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..backends.errors import Declined
from ..recipe import HALF_DTYPES
from ..runtime.modes import ThreadLocalDispatchMode

Expression = Hashable

RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"}
COPIES = {"alias", "detach", "clone"}
ROW_REDUCTIONS = {"mean", "sum"}
OPERATORS = {"native_layer_norm": 4, "_fused_rms_norm": 3}  # and where their epsilon stands


class Untraceable(Declined):
    """The function does something that no norm kernel can stand in for."""


class Trace(NamedTuple):
    output: Expression
    gradients: Expression  # None unless asked for
    eps: float | None
    row_width: int | None  # of the last reduction along rows
    operations: frozenset[str]
    reshapes: bool  # which may come out otherwise for other sizes
    saved: frozenset[str] = frozenset()  # the leaves whose own memory the gradients are computed from


def trace(function: Callable[[], Any], leaves: Mapping[str, Tensor], gradients: bool = False) -> Trace:
    """`leaves` names the tensors that `function` starts from. It may add to them while it runs."""
    tracer = _Tracer(leaves)
    with torch.set_grad_enabled(gradients), tracer:
        output = function()
    if not isinstance(output, Tensor):
        raise Untraceable(f"it returns a {type(output).__name__}, not one tensor")
    if "squeeze" in tracer.reshapes:
        raise Untraceable("it returns a squeezed view, whose shape depends on which sizes are 1")
    forward = Trace(
        (tracer.expression(output), output.dtype, output.shape),
        None,
        tracer.eps,
        tracer.row_width,
        frozenset(tracer.operations),
        bool(tracer.reshapes),
    )
    if not gradients or not output.requires_grad:
        return forward

    # The input has a gradient from elsewhere already, which shows the order in which the norm's are added to it.
    seeds = {"grad": torch.zeros_like(output), "earlier": torch.zeros_like(leaves["x"])}
    for name, seed in seeds.items():
        tracer.remember(seed, name)
    names = sorted(leaves)
    tracer.storages_read.clear()
    with tracer, torch.autocast(output.device.type, enabled=False):
        found = torch.autograd.grad(
            [output, leaves["x"]], [leaves[name] for name in names], list(seeds.values()), allow_unused=True
        )
    return forward._replace(
        gradients=frozenset(
            (name, tracer.expression(grad)) for name, grad in zip(names, found, strict=True) if grad is not None
        ),
        saved=frozenset(name for name in names if _memory(leaves[name])[0] in tracer.storages_read),
    )


class _Tracer(ThreadLocalDispatchMode):
    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.eps: float | None = None
        self.row_width: int | None = None
        self.operations: set[str] = set()
        self.reshapes: set[str] = set()
        self.storages_read: set[int] = set()
        self._leaves = leaves
        self._known: dict[int, tuple[Tensor, Expression]] = {}  # holds the tensors, so that their ids stay theirs

    def remember(self, tensor: Tensor, expression: Expression) -> None:
        self._known[id(tensor)] = tensor, expression

    def expression(self, value: Any) -> Expression:
        if isinstance(value, list | tuple):
            return tuple(map(self.expression, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._known:
            return self._known[id(value)][1]
        for name, leaf in self._leaves.items():
            if leaf is value:
                return name
        # Autograd hands back a saved result as a new object over the same memory.
        for known, expression in self._known.values():
            if _memory(known) == _memory(value) and (known.shape, known.dtype) == (value.shape, value.dtype):
                return expression
        return "a tensor from elsewhere", object()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in ("promote_types", "result_type"):
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable(f"it draws random numbers ({name})")
        if func.namespace != "aten":
            raise Untraceable(f"it calls {func.namespace}::{name}")
        if func._schema.is_mutable:
            self._require_private(args[0] if name.endswith("_") else None)
            name = name.removesuffix("_")
        result = func(*args, **kwargs)
        self.storages_read.update(_memory(value)[0] for value in args if isinstance(value, Tensor))

        results = tree_leaves(result)
        if any(isinstance(value, bool | int | float) for value in results):
            raise Untraceable("what it does depends on the values in its input")
        described = self._describe(name, args, kwargs, results[0]) if results else None
        for index, value in enumerate(results):
            if isinstance(value, Tensor):
                self.remember(value, (described, index) if index else described)
        return result

    def _require_private(self, target: Any) -> None:
        """An in-place step is only arithmetic if nothing else can see its target."""
        tensors = [*self._leaves.values(), *(tensor for tensor, _ in self._known.values())]
        intermediate = isinstance(target, Tensor) and id(target) in self._known and target._base is None
        if not intermediate or any(each is not target and _memory(each)[0] == _memory(target)[0] for each in tensors):
            raise Untraceable("it writes to its input or its own state")

    def _describe(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Expression:
        first = args[0] if args else None
        if not isinstance(first, Tensor) or not isinstance(result, Tensor):
            return name, object()
        if name in RESHAPES | COPIES and first.dtype == result.dtype and first.is_contiguous():
            self.reshapes |= {name} & RESHAPES
            return self.expression(first)
        if name == "_to_copy" and first.device == result.device:
            exact = first.dtype == result.dtype or (first.dtype in HALF_DTYPES and result.dtype == torch.float32)
            return self.expression(first) if exact else _rounded(self.expression(first), result.dtype)

        self.operations.add(name)
        if name == "pow" and not isinstance(args[1], Tensor) and args[1] == 2:
            name, args = "mul", (first, first)
        elif name == "pow" and not isinstance(args[1], Tensor) and args[1] == -0.5:
            name, args = "rsqrt", (first,)

        if name in ("add", "mul") and len(args) == 2 and not kwargs:
            return _rounded((name, frozenset(self._operands(name, args, result))), result.dtype)
        if name in ROW_REDUCTIONS and _reduces_last_dimension(args) and kwargs.get("dtype") in (None, first.dtype):
            self.row_width = first.shape[-1]
            return _rounded((name, self.expression(first), first.shape[-1], first.dtype), result.dtype)
        if name in OPERATORS and self.eps is None:
            given = args[OPERATORS[name]] if len(args) > OPERATORS[name] else None
            self.eps = torch.finfo(torch.float32).eps if given is None else given
            args = args[: OPERATORS[name]]
        elif name == "native_layer_norm_backward":
            args = args[:-1]
        # Other operations may care for the dtypes that they are given.
        dtypes = tuple(value.dtype for value in args if isinstance(value, Tensor))
        spread = tuple(_broadcast(value, result) for value in args if isinstance(value, Tensor))
        return _rounded(
            (name, self.expression(args), dtypes, spread, self.expression(sorted(kwargs.items()))), result.dtype
        )

    def _operands(self, name: str, args: Sequence[Any], result: Tensor) -> list[Expression]:
        adds_epsilon = (
            name == "add" and self.eps is None and not isinstance(args[1], Tensor) and result.shape[-1:] == (1,)
        )
        if adds_epsilon and self.row_width is not None:
            self.eps = float(args[1])
            return [self.expression(args[0]), "eps"]
        return [
            (self.expression(value), _broadcast(value, result)) if isinstance(value, Tensor) else value
            for value in args
        ]


def _memory(tensor: Tensor) -> tuple[int, int]:
    """Unlike an address, this also tells meta tensors apart."""
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


def _rounded(expression: Expression, dtype: torch.dtype) -> Expression:
    return expression if dtype == torch.float32 else (dtype, expression)


def _reduces_last_dimension(args: Sequence[Any]) -> bool:
    return (
        len(args) > 1
        and args[1] is not None
        and args[0].ndim > 0
        and [dim % args[0].ndim for dim in args[1]] == [args[0].ndim - 1]
    )


def _broadcast(operand: Tensor, result: Tensor) -> Expression:
    """How the operand is spread over the result, in terms that survive a reshape of both."""
    if operand.numel() == result.numel():
        return "whole"
    if operand.ndim == result.ndim and operand.shape == (*result.shape[:-1], 1):
        return "along rows of", result.shape[-1]
    trailing = tuple(operand.shape)
    while trailing[:1] == (1,):
        trailing = trailing[1:]
    if trailing and result.shape[-len(trailing) :] == trailing:
        return "repeated every", operand.numel()
    return tuple(operand.shape), tuple(result.shape)
