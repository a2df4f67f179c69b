"""A region: a piece of code that runs on kernels whenever its guard holds and there is a plan for the call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from ..errors import Declined
from ..modes import never_compiled, without_modes
from ..trace.guard import Guard
from ..trace.tracer import RegionCode
from . import checkpoints
from .inline_cache import NO_KEYWORDS, InlineCache, Operands, Plan, call_cached
from .operands import interception, signature, why_not_plain
from .planner import Options
from .plans import Decompositions, Plans, Wording, decomposed_as_called, follow, refusal

MAX_IN_A_POOL = 16
MAX_GUARDS = 4  # that one region keeps
# A trace takes as long as some hundred calls. A region may start with a few that find a new guard, and earns more.
FIRST_TRACES, CALLS_FOR_A_TRACE = 8, 1000
CHANGES_TOO_OFTEN = "what its code reads changes too often"


class _Pool(list[Plans]):
    """What like regions share, the newest first. It goes with the last of them, and so do its probes."""


_pools: WeakValueDictionary[Hashable, _Pool] = WeakValueDictionary()


class Region:
    """For a model's code. It holds no module: that comes with each call, among the arguments.

    Regions with the same `likeness`, such as one norm in each layer, share their traces and plans.
    """

    def __init__(
        self,
        likeness: Hashable,
        options: Options,
        calls: Counter[str] | None = None,
        wording: Wording = Wording(),  # noqa: B008
    ) -> None:
        self.likeness, self.options, self.wording = likeness, options, wording
        self.calls: Counter[str] = Counter() if calls is None else calls  # by how they were served
        self.inline_cache: InlineCache | None = None
        # A likeness names classes, and a class may hold its module. Guards tell apart what only hashes alike.
        self._pool = _pools.setdefault((hash(likeness), options, wording), _Pool())
        self._recent: tuple[Plans, ...] = ()  # the newest first
        self.traces = 0
        # For a site whose code runs late: surveys of whether its callees have effects, and a guard for the objection,
        # if any, to the calls that overtake it.
        self.callee_surveys: dict[int, Any] = {}
        self.overtaking: tuple[Any, str | None] = None, None

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], objection: str | None = None) -> Any:
        """What `function(*args, **kwargs)` gives, or None if the caller must run that."""
        results = NotImplemented if objection else call_cached(self.inline_cache, self.calls, function, args, kwargs)
        return self.slow_path(function, args, kwargs, objection) if results is NotImplemented else results

    @never_compiled
    def slow_path(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], objection: str | None = None
    ) -> Any:
        """With an `objection`, a kernel runs only if a checkpoint's forward pass ran one here."""
        entry = checkpoints.entry_for(self)
        if entry is None or not entry.is_binding:
            plans, plan, operands = self._choose(function, args, kwargs, objection)
            if entry is not None:
                entry.write(plan.run and (plans, plan, [*map(signature, operands)]))
            return follow(plan, operands, self.calls)
        if entry.read() is None:
            return follow(self._refusal(checkpoints.NOT_IN_FORWARD), (), self.calls)
        with without_modes():
            _, plan, operands = self._choose(function, args, kwargs, objection)
            if plan.run is None:  # hooks have come since, as a FLOP counter's do
                plans, earlier, signatures = entry.read()
                if (fetched := plans.guard.fetch(function, args, kwargs)) and [*map(signature, fetched)] == signatures:
                    plan, operands = earlier, fetched
            return follow(plan, operands, self.calls)

    def may_trace(self) -> bool:
        return self.traces < FIRST_TRACES + self.calls.total() // CALLS_FOR_A_TRACE

    def _refusal(self, reason: object) -> Plan:
        return refusal(reason, self.wording, self.options)

    def _choose(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], objection: str | None
    ) -> tuple[Plans | None, Plan, Operands]:
        if objection is not None:
            return None, self._refusal(objection), ()
        for plans in (*self._recent, *self._pool):
            operands = plans.guard.operands(function, args, kwargs)
            if operands and (plan := plans.known(operands) or plans.make(operands)):
                self._prefer(plans)
                return plans, plan, operands
        try:
            plans, operands = self._trace(function, args, kwargs)
        except Declined as reason:
            return None, self._refusal(reason), ()
        self._prefer(plans)
        return plans, plans.make(operands) or self._refusal("another thread has cleared its traces"), operands

    def _trace(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plans, Operands]:
        """Traces the code as it is really called: it may branch on the device, on dtypes or on autocast."""
        tensors = tuple(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        if reason := interception(tensors) if tensors else "it is given no tensor":
            raise Declined(reason)
        if not all(each.numel() for each in tensors):
            raise Declined("the input has no rows")
        if not self.may_trace():
            raise Declined(CHANGES_TOO_OFTEN)

        code = RegionCode(function, args, kwargs, _plain)
        decomposed = decomposed_as_called(code.run, tensors, lambda: code.trace)
        plans = self._plans_for(code.guard)
        operands = plans.guard.operands(function, args, kwargs)
        self.traces += not operands or plans not in self._recent
        if not operands:
            raise Declined("its code asks about something that is otherwise in a trace, such as inference mode")
        if reason := interception(operands):
            self._prefer(plans)
            raise Declined(reason)
        plans.learn(operands, decomposed)
        return plans, operands

    def _plans_for(self, guard: Guard) -> Plans:
        pool = self._pool
        for known in (*self._recent, *pool):
            if known.guard.operand_slots == guard.operand_slots and known.guard.checks_the_same_as(guard):
                return known
        plans = Plans(guard, self.options, self.wording)
        pool[:] = [plans, *pool][:MAX_IN_A_POOL]
        return plans

    def _prefer(self, plans: Plans) -> None:
        if self.inline_cache is not plans.inline_cache:
            self._recent = (plans, *(each for each in self._recent if each is not plans))[:MAX_GUARDS]
            self.inline_cache = plans.inline_cache


def _plain(tensor: Tensor) -> Tensor:
    if reason := why_not_plain(tensor):
        raise Declined(reason)
    return tensor


class FunctionRegion:
    """For a function of our own, which depends on nothing but its tensors, and so needs no guard.

    `function` takes the tensors, and must not branch on any size but their last. The last `target_count` tensors of
    a call are not passed to it: they receive its results. `check` raises for bad input, and runs once for each shape.

    Functions that differ only in some numbers share their `decompositions`. They are then written with probes for
    those, which are exact in float32, and `numbers` maps each probe to its value. `has_original` is as in `Work`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        count: int,
        options: Options,
        calls: Counter[str],
        *,
        check: Callable[[Operands], None] = lambda operands: None,
        target_count: int = 0,
        decompositions: Decompositions | None = None,
        numbers: Mapping[float, float] | None = None,
        wording: Wording = Wording(),  # noqa: B008
        has_original: bool = True,
    ) -> None:
        self._function, self._calls, self._check, self._target_count = function, calls, check, target_count
        self._plans = Plans(Guard((), count, (), range(1, count + 1)), options, wording, decompositions, numbers)
        self._has_original = has_original

    def call(self, operands: Operands) -> Any:
        """What the function gives, or `()` with targets. None if no kernel ran."""
        results = call_cached(self._plans.inline_cache, self._calls, None, operands, NO_KEYWORDS)
        if results is not NotImplemented:
            return results
        entry = checkpoints.entry_for(self)
        if entry is not None and entry.is_binding:
            with without_modes():
                plan = self._choose(operands) if entry.read() else self._plans.refusal(checkpoints.NOT_IN_FORWARD)
                return follow(plan, operands, self._calls)
        plan = self._choose(operands)
        if entry is not None:
            entry.write(plan.run is not None)
        return follow(plan, operands, self._calls)

    def _choose(self, operands: Operands) -> Plan:
        if (plan := self._plans.known(operands)) is None:
            self._check(operands)
            plan = self._plans.for_code(self._function, operands, self._target_count, self._has_original)
        return plan
