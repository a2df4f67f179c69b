"""Runs code on proxies, to learn what it computes, what it changes and all that it depends on.

The code reaches no real object that it could change. What it reads goes into a guard, and what it computes into a
trace. What the tracer has no rule for is refused, before it happens.
"""

from __future__ import annotations

import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import combinations
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..debug import debug
from ..errors import Declined, describe, raise_if_foreign
from . import attributes, calls, library, tensors
from .guard import Check, Guard, Read
from .ir import Trace
from .proxies import Proxy, Referent, map_nested, referent_of
from .recorder import Recorder, Source
from .results import Builder, check_unchanged, examples_in, write_on_copies
from .sizes import Number, Shape
from .state import UNIQUE, Restart, State, Stop, is_immutable, is_pinned

# What real objects raise too. Any other error may be a proxy's own, where C code has refused it.
_ORDINARY_ERRORS = (AttributeError, LookupError, StopIteration, ValueError, ImportError, GeneratorExit)


class TraceResult(NamedTuple):
    trace: Trace  # for a replay it gives the code's result and its effects, each a method and its arguments
    guard: Guard  # it fetches the trace's inputs
    example: Any  # for a region: the result on the examples


class Refused(Declined):
    """The code must run as it is. So it is likely to remain, for such tensors, while `guard` holds."""

    def __init__(self, reason: str, guard: Guard) -> None:
        super().__init__(reason)
        self.guard = guard


class RegionCode:
    """One call of code that must have no effects. After `run` it has a `guard`, and unless it was refused a `trace`.

    The guard does not cover the tensors' types, dtypes, devices and shapes, grad mode or autocast: the caller must.
    It must also see to what torch's operators do, such as drawing random numbers or writing to an example.
    """

    guard: Guard
    trace: Trace

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], vetted: Callable[[Tensor], Tensor]
    ) -> None:
        """Each tensor that the code meets goes through `vetted`, which may raise `Declined`."""
        self._call, self._vetted = (function, args, kwargs), vetted

    def run(self, example_for: Callable[[Tensor], Tensor]) -> Any:
        """Gives the code's result with an example in the place of each tensor. Raises `Refused`."""
        tracer = Tracer(*self._call[1:], lambda tensor: example_for(self._vetted(tensor)))
        try:
            self.trace, self.guard, example = tracer.run(*self._call)
        except Refused as refused:
            self.guard = refused.guard
            raise
        finally:
            tracer.close()
        return example


class Tracer(State):
    """Call `run` once, and then `close`. With a `device` the trace is for replay there, and may have effects."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        example_for: Callable[[Tensor], Tensor],
        device: torch.device | None = None,
    ) -> None:
        super().__init__(Recorder(len(args), tuple(kwargs)), device)
        self._example_for = example_for
        self._by_slot: dict[int, Any] = {}  # what the code has got
        self._by_id: dict[int, tuple[Source, Any]] = {}  # and the first for each object, so that `is` works
        self._immutables: list[Source] = []
        self._foreign: BaseException | None = None

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TraceResult:
        debugger = sys.gettrace()
        self.expected_errors.append(sys.exc_info()[1])
        try:
            sys.settrace(None)  # it may look at a frame's variables, which would count as the code's doing
            result, example = self._follow(function, args, kwargs)
        except Stop:
            pass
        except Exception as error:
            raise_if_foreign(error)
            debug("the tracer met an error", error)
            self.refusal = self.refusal or f"it does not run on a trial input ({describe(error)})"
        finally:
            sys.settrace(debugger)
            while self.scopes:
                self.scopes.pop().__exit__(None, None, None)
        if self._foreign is not None:
            raise self._foreign
        inputs = sorted(self.inputs, key=lambda value: value.shape is None)  # the tensors first
        guard = self.recorder.guard([self.inputs[value] for value in inputs])
        if self.refusal is not None:
            raise Refused(self.refusal, guard)
        return TraceResult(Trace(inputs, self.nodes, result), guard, example)

    def close(self) -> None:
        """Lets go of the modules and tensors at once. Its proxies are in cycles, which only the collector frees."""
        for source, proxy in self._by_id.values():
            source.value = source.items = None
            vars(referent_of(proxy)).clear()
        self.recorder.close()
        vars(self).clear()

    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        code = function.__code__ if type(function) is FunctionType else None
        declared = (code.co_varnames[: code.co_argcount] if code else ()) or ("self" if self.device else "argument",)
        names = ["function", *(*declared, *["argument"] * len(args))[: len(args)], *kwargs]
        roots = enumerate((function, *args, *kwargs.values()))
        callee, *given = (self.wrap(self.recorder.root(slot, value, names[slot])) for slot, value in roots)
        result = callee(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        if self.scopes:
            self.refuse("it changes autocast or grad mode")
        if self.context:
            self.refuse("it changes a context variable")
        self.finish()
        self._guard_identities()
        if self.device is None:
            return map_nested(_value_in_region, result), examples_in(self, result)
        build = Builder(self, write_on_copies(self)).build
        effects = tuple((method, build(container), *map(build, rest)) for method, container, rest in self.effects)
        built = build(result), effects
        check_unchanged(self, build)
        return built, None

    def finish(self) -> None:
        """Runs after the code, while the guard can still grow."""

    def attribute(self, owner: Proxy, name: str) -> Any:
        found = (attributes if referent_of(owner).example is None else tensors).get(self, owner, name)
        if name in self.compared_attributes:
            self.keep_apart(found)
        return found

    def call(self, callee: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.call(self, callee, args, kwargs)

    def special_method(self, owner: Proxy, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return calls.special_method(self, owner, name, args, kwargs)

    def notice(self, error: BaseException) -> None:
        if isinstance(error, Stop | Restart) or any(error is expected for expected in self.expected_errors):
            return
        self.expected_errors.append(error)
        try:
            if not isinstance(error, GeneratorExit):
                raise_if_foreign(error)
        except BaseException as foreign:
            self._foreign = foreign
            self.refuse("it was interrupted")
        if not isinstance(error, _ORDINARY_ERRORS):
            debug("the tracer met an error", error)
            self.refuse(f"it does not run on a trial input ({describe(error)})")

    def wrap(self, source: Source, key: Hashable = None) -> Any:
        if source.slot not in self._by_slot:
            self._by_slot[source.slot] = self._wrap_anew(source, key)
        return self._by_slot[source.slot]

    def _wrap_anew(self, source: Source, key: Hashable) -> Any:
        recorder, value, kind = self.recorder, source.value, type(source.value)
        varies = self.device is not None and (source.is_argument or key in self.changing)
        if varies and kind is int and (value or not source.is_argument):  # an argument of 0 means "nothing yet"
            recorder.pin_type(source)
            return Number(self, self.input_for(source), value)
        if kind in (tuple, torch.Size) and (varies or not is_immutable(value)):
            recorder.pin_type(source)
            recorder.require(Check.SAME, recorder.read(Read.APPLY, source, len), len(value))
            items = (recorder.item(source, at) for at in range(len(value)))
            return (tuple if kind is tuple else Shape)(map(self.wrap, items))
        if is_immutable(value):
            recorder.require(Check.IS if kind in UNIQUE else Check.SAME, source, value)
            if source.action is Read.ITEM:  # any other read may make a new object each time
                self._immutables.append(source)
            return value
        if id(value) in library.PURE_IDS or (kind.__module__ == "numpy" and issubclass(kind, numbers.Number)):
            return recorder.pin(source)
        if kind is MethodType:
            recorder.pin_type(source)
            return MethodType(*(self.wrap(recorder.attribute(source, name)) for name in ("__func__", "__self__")))
        return self._proxy_for(source)

    def _proxy_for(self, source: Source) -> Any:
        recorder, value, kind = self.recorder, source.value, type(source.value)
        is_tensor, pinned = issubclass(kind, Tensor), is_pinned(value)
        if pinned:
            recorder.pin(source)
        # A region's guard serves calls whose tensors are the same and calls whose tensors are not.
        if id(value) in self._by_id and not (is_tensor and self.device is None):
            first, proxy = self._by_id[id(value)]
            if not pinned:
                recorder.require(Check.IS_SLOT, source, first.slot)
            return proxy
        if is_tensor:
            recorder.require(Check.IS_INSTANCE, source, Tensor)
            try:
                example = self._example_for(value)
            except Declined as refusal:
                self.input_for(source, ())  # so that the refusal goes by this tensor too
                self.refuse(f"it reads `{source.name}`: {refusal}")
            referent = tensors.new_tensor(self, example, self.input_for(source, example.shape), kind, source.name)
        else:
            if not pinned:
                recorder.pin_type(source)
            referent = Referent(self, kind, source.name)
        referent.source = source
        self._by_id[id(value)] = source, (proxy := referent.proxy())
        return proxy

    def _guard_identities(self) -> None:
        """No proxy hears of an `is`, so all that one might have compared must stay as alike or as apart as it is."""
        for source in self._immutables if self.compares_identities else ():
            self.recorder.pin(source)
        for a, b in self._pairs_kept_apart():
            if a.value is b.value:
                self.refuse(f"it uses `is`, and `{a.name}` and `{b.name}` are one tensor")
            self.recorder.require_apart(a, b)

    def _pairs_kept_apart(self) -> Iterator[tuple[Source, Source]]:
        by_class = defaultdict[type, list[Source]](list)
        for source, _ in self._by_id.values():
            if not isinstance(source.value, Tensor):
                by_class[type(source.value)].append(source)
        if self.compares_identities and self.device is None:  # a replay never takes one tensor for two inputs
            by_class[Tensor] = [*self.inputs.values()]
        compared = {type(source.value) for source in self.compared.values()}
        for cls, sources in by_class.items():
            for a, b in combinations(sources, 2) if self.compares_identities or cls in compared else ():
                is_compared = self.compares_identities or a.slot in self.compared or b.slot in self.compared
                if is_compared and not (is_pinned(a.value) and is_pinned(b.value)):
                    yield a, b


def _value_in_region(result: Any) -> Any:
    return referent_of(result).value if type(result) is Proxy else None
