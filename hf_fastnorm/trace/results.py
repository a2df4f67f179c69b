"""What gets out of traced code: its result and its effects. Each play builds the objects among them anew."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from .._compat import TensorBase, storage_of
from .guard import MISSING, same
from .ir import Kind, Node, Value, check, values_in
from .proxies import Proxy, map_nested, referent_of
from .sizes import Number, Shape
from .state import Effect, State, is_immutable, is_pinned


def examples_in(tracer: State, result: Any) -> Any:
    """The result as the real code would have given it."""

    def example(value: Any) -> Any:
        if type(value) is Shape:
            return torch.Size(map(example, value))
        if type(value) is not Proxy:
            return value.example if type(value) is Number else value
        referent = referent_of(value)
        if referent.example is None and referent.source is None:
            tracer.refuse(f"it returns a {referent.cls.__name__} that it has made")
        return referent.source.value if referent.example is None and referent.source else referent.example

    return map_nested(example, result)


def write_on_copies(tracer: State) -> dict[Value, Value]:
    """Has the trace write into a copy of each argument that it changes, and copy that back as an effect.

    So even such a write is held back. Gives the input that each copy is made of.
    """
    originals = {copy: tracer.input_for(tracer.inputs.pop(copy), copy.shape) for copy in tracer.written_tensors}
    if not originals:
        return originals
    written, max_bytes = tuple(originals.values()), tracer.kernels * tracer.max_copied_bytes
    plain = (value for value, source in tracer.inputs.items() if type(source.value) is Tensor)
    others = tuple(value for value in plain if value not in written)
    args = written, others, max_bytes
    real: tuple[Any, Any] = map_nested(lambda value: tracer.inputs[value].value, (written, others))
    if not _can_be_copied(*real, max_bytes):
        tracer.refuse("it writes into an argument that is too large to copy, or that shares its memory")
    nodes, waiting, tracer.nodes = tracer.nodes, dict(originals), []
    tracer.nodes.append(Node(_can_be_copied, args, {}, [*values_in(args)], answer := Value(), Kind.HOST))
    tracer.nodes.append(Node(check, (answer, True, 0), {}, (answer,), None, Kind.SIZE))
    for node in nodes:
        for copy in node.inputs:
            if original := waiting.pop(copy, None):
                tracer.nodes.append(Node(TensorBase.clone, (original,), {}, (original,), copy, Kind.KERNEL))
        tracer.nodes.append(node)
    tracer.effects += [Effect(TensorBase.copy_, original, (copy,)) for copy, original in originals.items()]
    return originals


def _can_be_copied(written: tuple[Tensor, ...], others: tuple[Tensor, ...], max_bytes: int) -> bool:
    storages = {*map(storage_of, written)}
    is_apart = len(storages) == len(written) and storages.isdisjoint(map(storage_of, others))
    is_like_a_copy = all(tensor.is_contiguous() and not tensor.storage_offset() for tensor in written)
    return is_apart and is_like_a_copy and sum(tensor.nbytes for tensor in written) <= max_bytes


def check_unchanged(tracer: State, build: Callable[[Any], Any]) -> None:
    """Ends the trace with checks that no other thread has changed what it has read and is about to replace."""
    for container, key, read in tracer.shared_reads:
        args = build(container), key, MISSING if read is MISSING else build(read)
        tracer.nodes.append(Node(_still_holds, args, {}, [*values_in(args)], answer := Value(), Kind.HOST))
        tracer.check(answer, True)


def _still_holds(container: Any, key: Any, read: Any) -> bool:
    if isinstance(container, list):
        return len(container) == len(read) and all(map(_is_same, container, read))
    return _is_same(dict.get(container, key, MISSING), read)


def _is_same(now: Any, read: Any) -> bool:
    return now is read or (is_immutable(now) and same(now, read))


def fill(made: Any, attributes: dict[str, Any], items: dict[Any, Any]) -> None:
    """Gives a new object its state without running any code of its class."""
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    base: Any = OrderedDict if isinstance(made, OrderedDict) else dict
    for key, item in items.items():
        base.__setitem__(made, key, item)


class Builder:
    """Adds the nodes that build an object. One that is met twice is built once, so aliases stay aliases."""

    def __init__(self, tracer: State, originals: dict[Value, Value]) -> None:
        self._tracer, self._originals = tracer, originals
        self._built: dict[int, tuple[Value, Any]] = {}  # by `id`, with the object, which must not give that up

    def build(self, value: Any) -> Any:
        """The value as the trace has it."""
        tracer, kind = self._tracer, type(value)
        if is_immutable(value) or kind in (type, Value) or kind.__module__ == "numpy":
            return value
        if id(value) in self._built:
            return self._built[id(value)][0]
        if kind is Number:
            return value.value
        if kind is tuple:
            return tuple(map(self.build, value))
        if kind is slice:
            return slice(*map(self.build, (value.start, value.stop, value.step)))
        if kind is Shape or kind.__module__ == "torch.return_types":
            return self._add(torch.Size if kind is Shape else kind, self.build(tuple(value)))
        if kind is MethodType:
            return self._add(MethodType, self.build(value.__func__), self.build(value.__self__))
        if kind in (list, set):
            made = self._new(value, kind)
            self._add(list.extend if kind is list else set.update, made, self.build(tuple(value)))
            return made
        if kind in (dict, OrderedDict):
            return self._filled(self._new(value, kind), {}, value)
        if kind is not Proxy:
            tracer.refuse(f"it hands on a {kind.__name__} that it has made")

        referent = referent_of(value)
        if referent.source is None and referent.example is None:
            base = next(base for base in (OrderedDict, dict, object) if issubclass(referent.cls, base))
            return self._filled(self._new(value, base.__new__, referent.cls), referent.attributes, referent.items or {})
        if referent.source is not None and is_pinned(referent.source.value):
            return referent.source.value
        made = tracer.value_of(referent)
        if made.base in tracer.written_tensors:
            tracer.refuse("it hands on a view of a tensor that it has written into")
        return self._originals.get(made, made)

    def _new(self, original: Any, function: Any, *args: Any) -> Value:
        self._built[id(original)] = (made := self._add(function, *args)), original
        return made

    def _filled(self, made: Value, *states: dict[Any, Any]) -> Value:
        built = ({self.build(key): self.build(item) for key, item in state.items()} for state in states)
        self._add(fill, made, *built)
        return made

    def _add(self, function: Any, *args: Any) -> Value:
        self._tracer.nodes.append(Node(function, args, {}, [*values_in(args)], result := Value(), Kind.HOST))
        return result
