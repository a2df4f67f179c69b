"""Calls of torch's ATen operators, with the tensors between them, and the dispatch mode that logs them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat import storage_of
from ..errors import Declined
from ..modes import ThreadLocalDispatchMode
from .operations import aten

_FILLS = {"zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}  # None: the value is the last argument


@dataclass(eq=False)
class AtenTensor:
    """One tensor of a decomposition."""

    probe: Tensor  # as the log saw it
    call: AtenCall | None = None  # None for what the code was given
    overwritten: bool = False  # by a later step, so `probe` is a copy, outside autograd's graph

    @property
    def memory(self) -> int:
        return storage_of(self.probe)


@dataclass(eq=False)
class AtenCall:
    operator: Any
    arguments: dict[str, Any]  # all of them, by name, in order. Each tensor is an `AtenTensor`.
    number: int  # its place in the decomposition
    results: list[AtenTensor | None] = field(default_factory=list)
    detaches: bool = False  # it reads a value past autograd, by `detach` or under `no_grad`

    @property
    def name(self) -> str:
        """The same for an operator and its in-place form."""
        name: str = self.operator.overloadpacket.__name__
        return name.removesuffix("_")

    @property
    def inputs(self) -> list[AtenTensor]:
        return [each for each in flattened(self.arguments.values()) if isinstance(each, AtenTensor)]

    @property
    def result(self) -> AtenTensor:
        assert self.results[0] is not None
        return self.results[0]

    def split(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments like this call's, as the positional ones and the keywords that the operator takes."""
        keywords = {each.name for each in self.operator._schema.arguments if each.kwarg_only}
        positional = [value for name, value in arguments.items() if name not in keywords]
        return positional, {name: value for name, value in arguments.items() if name in keywords}


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def replaced(arguments: Mapping[str, Any], kind: type, replace: Any) -> dict[str, Any]:
    """With `replace` applied to each argument of this kind, in lists too."""

    def one(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [one(each) for each in value]
        return replace(value) if isinstance(value, kind) else value

    return {name: one(value) for name, value in arguments.items()}


def calls_between(given: Collection[AtenTensor], results: Iterable[AtenTensor]) -> list[AtenCall]:
    """The calls that make the results from the given values, in the order of the decomposition."""
    found: set[AtenCall] = set()
    waiting = list(results)
    while waiting:
        value = waiting.pop()
        if value not in given and value.call is not None and value.call not in found:
            found.add(value.call)
            waiting += value.call.inputs
    return sorted(found, key=lambda call: call.number)


class OperatorLog(ThreadLocalDispatchMode):
    """Lets the operators run, and notes them. It stops code that does more than compute, before that has any effect."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self._known: dict[int, tuple[Tensor, AtenTensor]] = {}  # holds the tensors, so that their ids stay theirs

    def for_backward(self) -> OperatorLog:
        """One that goes on from here, and leaves this one as it is."""
        branch = OperatorLog()
        branch.calls, branch._known = self.calls.copy(), self._known.copy()
        return branch

    @property
    def probes(self) -> list[Tensor]:
        """All that it holds on to."""
        results = (value.probe for call in self.calls for value in call.results if value is not None)
        return [*results, *(tensor for tensor, _ in self._known.values())]

    def given(self, probe: Tensor) -> AtenTensor:
        return self._note(probe, AtenTensor(probe))

    def value(self, tensor: Tensor) -> AtenTensor:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        # Autograd hands back a saved tensor as a new object over the same memory.
        place = _place(tensor)
        for known, value in reversed(self._known.values()):
            if _place(known) == place:
                return value
        raise Declined("it uses a tensor that is neither an argument nor an attribute")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in ("promote_types", "result_type"):
            return func(*args, **kwargs)
        if name == "detach":
            self._note(result := func(*args), self.value(args[0]))
            return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Declined(f"it draws random numbers ({name})")
        if func.namespace != "aten":
            raise Declined(f"it calls {func.namespace}::{name}")
        if name in ("_local_scalar_dense", "equal", "is_nonzero"):
            raise Declined("what it does depends on the values in its input")

        fill = name.removeprefix("new_").removesuffix("_like")
        if fill in _FILLS or (name == "lift_fresh" and not args[0].ndim):
            result = func(*args, **kwargs)
            number = result.item() if name == "lift_fresh" else args[-1] if _FILLS[fill] is None else _FILLS[fill]
            arguments = {"size": [*result.shape], "fill_value": number, "dtype": result.dtype, "device": result.device}
            call = AtenCall(aten.full.default, arguments, len(self.calls))
        else:
            call = self._call(func, args, kwargs)
            result = func(*args, **kwargs)
        self.calls.append(call)
        call.results = [
            self._note(each, AtenTensor(each, call)) if isinstance(each, Tensor) else None
            for each in flattened([result])
        ]
        return result

    def _call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> AtenCall:
        arguments = {
            each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
            for index, each in enumerate(operator._schema.arguments)
        }
        call = AtenCall(operator, replaced(arguments, Tensor, self.value), len(self.calls))
        tensors = [each for each in flattened(arguments.values()) if isinstance(each, Tensor)]
        call.detaches = any(
            value.probe.requires_grad and not (tensor.requires_grad and torch.is_grad_enabled())
            for tensor, value in zip(tensors, call.inputs, strict=True)
        )
        if operator._schema.is_mutable:
            in_place = operator.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in operator.tags
            self._release(args[0] if in_place else None)
        return call

    def _release(self, target: Tensor | None) -> None:
        """An in-place step is only arithmetic if nothing else can see its target."""
        value = None if target is None else self.value(target)
        if target is None or value is None or value.call is None:
            raise Declined("it writes to its input or its own state")
        if any(other is not value and storage_of(known) == value.memory for known, other in self._known.values()):
            raise Declined("it writes to a tensor through a view, or to one that has views")
        value.probe, value.overwritten = target.clone(), True
        self._known = {key: entry for key, entry in self._known.items() if entry[1] is not value}

    def _note(self, tensor: Tensor, value: AtenTensor) -> AtenTensor:
        self._known[id(tensor)] = tensor, value
        return value


class ShapeLog(OperatorLog):
    """For tensors of full size. It keeps only their shapes and strides, so they are freed as in the original code."""

    def __init__(self) -> None:
        super().__init__()
        self._given_memories: set[int] = set()

    def given(self, probe: Tensor) -> AtenTensor:
        self._given_memories.add(storage_of(probe))
        return super().given(probe)

    def _release(self, target: Tensor | None) -> None:
        if target is None or storage_of(target) in self._given_memories:
            raise Declined("it writes to its input or its own state")

    def _note(self, tensor: Tensor, value: AtenTensor) -> AtenTensor:
        if value.probe is tensor:
            value.probe = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self._known[id(tensor)] = value.probe, value
        return value


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
