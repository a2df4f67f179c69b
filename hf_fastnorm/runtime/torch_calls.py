"""Makes the calls of a decomposition again, on real tensors: those that a schedule leaves to torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..program.aten_calls import AtenCall, AtenTensor, flattened
from ..program.decomposition import SIZE_ARGUMENTS
from ..program.operations import aten
from ..program.probes import Scale

Tensors = dict[AtenTensor, Tensor]

# A weight's gradient ends in this. The method takes half the operator's time on a small tensor.
_METHODS = {aten.sum.dim_IntList: Tensor.sum}


class TorchCall(NamedTuple):
    operator: Callable[..., Any]
    positional: list[Any]
    keywords: dict[str, Any]
    results: list[AtenTensor | None]
    last_uses: list[AtenTensor]  # freed afterwards, as they would be in the original code

    def __call__(self, tensors: Tensors) -> None:
        arguments = [
            tensors[each] if type(each) is AtenTensor else each(tensors) if type(each) is partial else each
            for each in self.positional
        ]
        made = self.operator(*arguments, **self.keywords)
        tensors.update(zip(self.results, (made,) if isinstance(made, Tensor) else made, strict=True))  # type: ignore[arg-type]
        for value in self.last_uses:
            del tensors[value]


def torch_calls(calls: list[AtenCall], kept: set[AtenTensor], scale: Scale) -> list[TorchCall]:
    """`kept` are the values that are needed afterwards."""
    needed, made = set(kept), []
    for call in reversed(calls):
        arguments = {name: _real_argument(name, each, scale) for name, each in call.arguments.items()}
        made.append(TorchCall(_operator(call), *call.split(arguments), call.results, [*{*call.inputs} - needed]))
        needed.update(call.inputs)
    return made[::-1]


def _operator(call: AtenCall) -> Callable[..., Any]:
    if call.name in ("view", "_unsafe_view") and "size" in call.arguments:
        return Tensor.reshape  # a saved tensor may come back from a hook with other strides
    if call.operator._schema.is_mutable:
        return lambda target, *others, **keywords: call.operator(target.clone(), *others, **keywords)
    return _METHODS.get(call.operator, call.operator)


def _real_argument(name: str, argument: Any, scale: Scale) -> Any:
    if name in SIZE_ARGUMENTS:
        return scale.grow_all(argument)
    if any(isinstance(each, AtenTensor) for each in flattened([argument])) and isinstance(argument, list):
        return partial(lambda values, tensors: [tensors.get(each) for each in values], argument)
    return scale.numbers.get(argument, argument) if type(argument) is float else argument
