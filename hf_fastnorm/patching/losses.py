"""Runs a model's loss function with a proxy for the logits, which turns its cross-entropy into ours.

The function's own code still shifts the labels, picks the reduction and divides by the number of tokens.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat
from .._compat import tree_map_only
from ..errors import Declined
from ..loss import LossTally, cross_entropy, require_plain
from ..modes import never_compiled
from .candidates import home_of, runs_only_torchs_code

USERS_OWN = "the loss function is the user's own"

_ARGUMENTS = inspect.signature(F.cross_entropy)
_SAME_EITHER_WAY = (Tensor.device.__get__, Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim)  # type: ignore[attr-defined]


@never_compiled
def call_loss(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tally: LossTally) -> Any:
    if isinstance(function, nn.Module) and not isinstance(function, nn.CrossEntropyLoss):
        return function(*args, **kwargs)  # the same variable holds another loss for regression
    logits: Any = next(filter(_may_be_logits, (*args, *kwargs.values())), None)
    with tally.deciding(call_loss, partial(_require_known, function, logits)) as serves:
        if not serves:
            return function(*args, **kwargs)
        proxy = Deferred.of(logits, _Call(tally))
        result = (function.forward if isinstance(function, nn.Module) else function)(
            *(proxy if each is logits else each for each in args),
            **{name: proxy if each is logits else each for name, each in kwargs.items()},
        )
    if not proxy.call.is_counted:
        tally.fall_back("it is not a cross-entropy of the logits themselves")
    return result.realised() if type(result) is Deferred else result


def _may_be_logits(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _require_known(function: Any, logits: Tensor | None) -> None:
    """Other people's code could tell the proxy from a tensor, or hand it to a kernel of its own."""
    if not home_of(F.cross_entropy).startswith("torch.nn.") or not inspect.isbuiltin(_compat.cross_entropy_loss()):
        raise Declined("something has replaced F.cross_entropy")
    if isinstance(function, nn.Module):
        if type(function) is not nn.CrossEntropyLoss:
            raise Declined(USERS_OWN)
        if not runs_only_torchs_code(function):
            raise Declined("the loss has hooks or another `forward`")
    elif function is not F.cross_entropy:
        used = list(_with_helpers(function, set()))
        if not all(home_of(each).startswith("transformers.loss.") for each in used):
            raise Declined(USERS_OWN)
        if not any("cross_entropy" in each.__code__.co_names for each in used):
            raise Declined("it is not a cross-entropy")
    if logits is None:
        raise Declined("it is given no logits")
    if not _compat.is_torch_function_enabled():
        raise Declined("__torch_function__ is disabled")
    require_plain(logits)


def _with_helpers(function: Any, seen: set[int]) -> Iterator[Any]:
    """The function, and the global functions that it calls."""
    seen.add(id(function))
    yield function
    for name in function.__code__.co_names if isinstance(function, FunctionType) else ():
        helper = function.__globals__.get(name)
        if callable(helper) and not isinstance(helper, type) and id(helper) not in seen:
            yield from _with_helpers(helper, seen)


@dataclass
class _Call:
    """What the proxies of one call share."""

    tally: LossTally
    is_counted: bool = False
    is_exposed: bool = False  # a real tensor has been handed out, and may have been edited


class Deferred(Tensor):
    """Stands for the logits, or for a float32 copy of them that has not been made. Any use that is not known here
    makes the copy after all, and goes on with that."""

    call: _Call
    source: Tensor  # with the shape that this stands for, but in the logits' dtype
    widens: bool
    make: Callable[[], Tensor]  # gives what this stands for

    @classmethod
    def of(
        cls, source: Tensor, call: _Call, widens: bool = False, make: Callable[[], Tensor] | None = None
    ) -> Deferred:
        made: Deferred = _compat.make_subclass(cls, _NOTHING)
        vars(made).update(call=call, source=source, widens=widens, make=cache(make or (lambda: source)))
        return made

    def realised(self) -> Tensor:
        self.call.is_exposed = True
        return self.make()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_deferred = args and type(args[0]) is cls and not args[0].call.is_exposed
        if is_deferred and (result := args[0]._deferring(function, args[1:], kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.realised, (args, kwargs))
        return function(*args, **kwargs)

    def _deferring(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the function needs the real tensor."""
        source, make = self.source, self.make
        if function is F.cross_entropy:
            return self._cross_entropy(_ARGUMENTS.bind(source, *args, **kwargs))
        if kwargs or not all(type(each) is int for each in args):
            return None
        if function in _SAME_EITHER_WAY:
            return function(source, *args)
        if not source.is_contiguous():  # a copy would have other strides, and so allow other views
            return None
        if function is Tensor.float:
            return self.of(source, self.call, True, lambda: make().float())
        if function in (Tensor.view, Tensor.reshape):
            return self.of(function(source, *args), self.call, self.widens, lambda: function(make(), *args))
        return None

    def _cross_entropy(self, bound: inspect.BoundArguments) -> Tensor | None:
        bound.apply_defaults()
        given, tally = bound.arguments, self.call.tally
        self.call.is_counted = True
        is_smoothed = type(given["label_smoothing"]) not in (int, float) or given["label_smoothing"] != 0
        if is_smoothed or any(given[name] is not None for name in ("weight", "size_average", "reduce")):
            tally.fall_back("it has class weights, label smoothing or deprecated arguments")
            return None
        return cross_entropy(
            self.source, given["target"], given["ignore_index"], given["reduction"], self.widens, tally
        )


_NOTHING = torch.empty(0, device="meta")
