"""A trace: a straight list of calls, which prints as the Python function that plays it."""

from __future__ import annotations

import builtins
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Python's `warnings` raises TypeError for a frame whose globals have such a registry. So an operation that would warn
# fails instead, whatever the filters are, and the real code runs and warns in its own name.
WARNINGS_RAISE = {"__warningregistry__": False, "__name__": __name__, "__builtins__": builtins}


class Value:
    """A tensor, number or object that is known only when the trace plays."""

    __slots__ = ("base", "shape")

    def __init__(self, shape: tuple[int, ...] | None = None, base: Value | None = None) -> None:
        self.shape = shape  # that it had while it was traced; None unless it is a tensor
        self.base = base  # the value whose memory it may share, at this shape or another


class Kind(enum.Enum):
    SIZE = "size"  # reads a size, computes with sizes or checks them
    VIEW = "view"  # gives a view, or a copy where the strides allow none
    KERNEL = "kernel"  # computes on the trace's device
    HOST = "host"  # needs the host at each play, so no CUDA graph can hold it


class Node(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]  # constants and values, also inside tuples, lists, dicts and slices
    kwargs: dict[str, Any]
    inputs: Sequence[Value]  # the values among those
    result: Value | tuple[Value, ...] | None
    kind: Kind
    writes: Sequence[Value] = ()  # the inputs that it changes in place

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,) if isinstance(self.result, Value) else self.result or ()


class CheckFailed(Exception):
    """The code would take another branch than it did in the trace. The argument counts the kernels up to there."""


def check(found: object, expected: object, kernels: int) -> None:
    if found != expected:
        raise CheckFailed(kernels)


class Trace:
    def __init__(self, inputs: Sequence[Value], nodes: Sequence[Node], result: Any) -> None:
        self.inputs, self.nodes, self.result = inputs, _without_unused_sizes(nodes, result), result

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Takes the inputs and gives the result. Raises `CheckFailed`, or what an operation raises."""
        source, constants = self._printed
        namespace: dict[str, Any] = constants | WARNINGS_RAISE
        exec(_compiled(source), namespace)
        return namespace.pop("play")

    @cached_property
    def key(self) -> Hashable:
        """Equal for traces that do the same, as those of like layers do."""
        source, constants = self._printed
        return source, *((type(value), getattr(value, "key", value)) for value in constants.values())

    def __str__(self) -> str:
        return self._printed[0]

    @cached_property
    def _printed(self) -> tuple[str, dict[str, Any]]:
        """The source, and the constants that it names. Each value is freed after its last use."""
        printer = _Printer()
        lines = [f"def play({', '.join(map(printer.text, self.inputs))}):"]
        needed, freed = {*self.inputs, *values_in(self.result)}, []
        for node in reversed(self.nodes):
            last = [value for value in dict.fromkeys((*node.inputs, *node.results)) if value not in needed]
            needed.update(last)
            freed.append([value for value in last if value.shape is not None])
        for node, tensors in zip(self.nodes, reversed(freed), strict=True):
            line = printer.statement(node)
            lines.append(f"    {line}; del {', '.join(map(printer.text, tensors))}" if tensors else f"    {line}")
        return "\n".join([*lines, f"    return {printer.text(self.result)}"]), printer.constants


@lru_cache(maxsize=32)  # like layers print alike
def _compiled(source: str) -> CodeType:
    return compile(source, "<trace>", "exec")


def values_in(argument: Any) -> Iterable[Value]:
    if type(argument) is Value:
        yield argument
    elif type(argument) in (tuple, list, dict):
        for item in argument.items() if type(argument) is dict else argument:
            yield from values_in(item)


def inputs_of(nodes: Sequence[Node]) -> list[Value]:
    """What these nodes take from elsewhere, in the order of first use."""
    made = {value for node in nodes for value in node.results}
    return [*{value: None for node in nodes for value in node.inputs if value not in made}]


def _without_unused_sizes(nodes: Sequence[Node], result: Any) -> list[Node]:
    """Code that asks for a shape seldom uses all of it. Other unused calls stay, since they may raise."""
    needed, kept = {*values_in(result)}, []
    for node in reversed(nodes):
        if node.kind is not Kind.SIZE or node.result is None or node.result in needed:
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


class _Printer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # by `id`

    def statement(self, node: Node) -> str:
        text = self.text
        arguments = [*map(text, node.args), *(f"{name}={text(value)}" for name, value in node.kwargs.items())]
        call = f"{text(node.function)}({', '.join(arguments)})"
        return call if node.result is None else f"{text(node.result)} = {call}"

    def text(self, argument: Any) -> str:
        kind = type(argument)
        if name := self._names.get(id(argument)):
            return name
        if kind is Value:
            name = f"v{len(self._names) - len(self.constants)}"
        elif kind in (int, bool, str, type(None)) or (kind is float and math.isfinite(argument)):
            return repr(argument)
        elif kind is tuple:
            return f"({', '.join(map(self.text, argument))}{',' if len(argument) == 1 else ''})"
        elif kind is list:
            return f"[{', '.join(map(self.text, argument))}]"
        elif kind is dict:
            return f"{{{', '.join(f'{self.text(key)}: {self.text(item)}' for key, item in argument.items())}}}"
        elif kind is slice:
            return f"slice{self.text((argument.start, argument.stop, argument.step))}"
        else:
            word = getattr(argument, "__name__", kind.__name__).strip("_")
            name = f"{word if word.isidentifier() else 'constant'}_{len(self.constants)}"
            self.constants[name] = argument
        self._names[id(argument)] = name
        return name
