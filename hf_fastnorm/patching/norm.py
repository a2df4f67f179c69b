"""What a patched norm does when it is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..autograd import choose_route, needs_gradients
from ..backends.errors import Declined
from ..backends.plan import Task
from ..backends.routing import FALLBACK, Route, Router, autocast_dtype, interception
from ..recipe import FLOAT_DTYPES
from ..runtime import checkpoints
from .configurations import Configuration, configuration_for, shared_with
from .recognise import (
    Match,
    Probe,
    Unrecognised,
    input_parameters,
    matches,
    own_tensors,
    probe_shape,
    require_same_at_full_size,
)
from .shortcut import Shortcuts, with_route

MOST_GUARDS = 4  # that a patch keeps
# A trace takes as long as some hundred calls. A norm may start with a few that find a new guard, and earns more.
FIRST_TRACES, CALLS_FOR_A_TRACE = 8, 1000

NOT_FUSED = "add not fused: "


class Options(NamedTuple):
    numerics: str
    backend: str


class Form(NamedTuple):
    """A way to call a norm: its tensors before the parameters, and the results."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]
    argument_count: int = 1  # how many of the inputs `forward` takes
    instead: str = FALLBACK  # in the report, goes before the reason why no kernel ran


PLAIN, GATED, ADDED, ADDED_KEEPING_SUM = range(4)
FORMS = (
    Form(("x",), ("output",)),
    Form(("x", "gate"), ("output",), argument_count=2),
    # After a fused call is declined, the add runs by itself and the norm is called as usual.
    Form(("x", "residual"), ("output",), instead=NOT_FUSED),
    Form(("x", "residual"), ("output", "sum"), instead=NOT_FUSED),
)


class _Served(NamedTuple):
    """A configuration, as one patch uses it."""

    configuration: Configuration
    routers: list[Router]  # for each form, as are the shortcuts
    shortcuts: list[Shortcuts | None]


class _Untraced(Exception):
    """The guard holds, but no trace of this kind of call gave it: in this one the code may read other things."""


class NormPatch:
    """The state of one patched norm. It holds no reference to the module, whose copies may share it."""

    def __init__(self, options: Options, configuration: Configuration | None = None) -> None:
        self.options = options
        self.calls: Counter[str] = Counter()
        self.shortcuts: list[Shortcuts | None] = [None] * len(FORMS)
        self._recent: tuple[_Served, ...] = ()  # the newest first
        self._traces = 0
        if configuration is not None:
            self._prefer(self._serving(configuration))

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """A call of `forward`, with whatever arguments."""
        if len(args) == 1 and not kwargs:
            return self.run(module, PLAIN, args)
        declared = input_parameters(type(module).forward)
        given = [
            *args,
            *(kwargs[each.name] for each in declared[len(args) : len(args) + len(kwargs)] if each.name in kwargs),
        ]
        if len(given) == len(args) + len(kwargs):
            while 1 < len(given) <= len(declared) and given[-1] is None and declared[len(given) - 1].default is None:
                given.pop()
            if len(given) in (1, 2):
                return self.run(module, PLAIN if len(given) == 1 else GATED, tuple(given))
        self.calls[FALLBACK + "it was called with further arguments"] += 1
        return None

    def run(self, module: nn.Module, form: int, inputs: tuple[Any, ...]) -> list[Tensor] | None:
        """The results, or None if the original code must run."""
        if (hooks := checkpoints.saving_hooks()) is None:
            return self._run(module, form, inputs)
        skip = partial(self._fall_back, form, checkpoints.NOT_IN_FORWARD)
        return checkpoints.as_in_forward(hooks, partial(self._run, module, form, inputs), skip)

    def _run(self, module: nn.Module, form: int, inputs: tuple[Any, ...]) -> list[Tensor] | None:
        for served in self._recent:
            try:
                if (parameters := _parameters(served.configuration, module, form, inputs)) is not None:
                    return self._route(served, module, form, inputs + parameters)
            except _Untraced:
                pass
        try:
            configuration, parameters = self._find_or_trace(module, form, inputs)
        except Declined as reason:
            self._fall_back(form, str(reason))
            return None
        return self._route(self._serving(configuration), module, form, inputs + parameters)

    def _fall_back(self, form: int, reason: str) -> None:
        self.calls[FORMS[form].instead + reason] += 1

    def _route(self, served: _Served, module: nn.Module, form: int, tensors: tuple[Any, ...]) -> list[Tensor] | None:
        configuration, routers, shortcuts = served
        router = routers[form]
        results = router.repeat(tensors) or router.run(
            tensors, configuration.routes[self.options, form], partial(self._choose, module, configuration, form)
        )
        shortcuts[form] = with_route(shortcuts[form], router.last, configuration.guard, len(FORMS[form].inputs))
        if shortcuts is not self.shortcuts:
            self._prefer(served)
        return results

    def _serving(self, configuration: Configuration) -> _Served:
        shortcuts = configuration.shortcuts.setdefault(self.options, [None] * len(FORMS))
        return _Served(configuration, [Router(self.calls, form.instead) for form in FORMS], shortcuts)

    def _prefer(self, served: _Served) -> None:
        others = [each for each in self._recent if each.configuration is not served.configuration]
        self._recent, self.shortcuts = (served, *others)[:MOST_GUARDS], served.shortcuts

    def _find_or_trace(
        self, module: nn.Module, form: int, inputs: tuple[Any, ...]
    ) -> tuple[Configuration, tuple[Tensor, ...]]:
        """A configuration that knows this kind of call, and the module's parameters. Raises `Declined`."""
        if reason := interception(inputs):
            raise Declined(reason)
        _require_rows(form, inputs)
        for configuration in tuple(shared_with(module)):
            parameters = _parameters(configuration, module, form, inputs)
            if parameters is not None and (reason := interception(inputs + parameters)):
                raise Declined(reason)
            if parameters is not None and _kind(form, inputs + parameters) in configuration.confirmed:
                return configuration, parameters

        if self._traces >= FIRST_TRACES + self.calls.total() // CALLS_FOR_A_TRACE:
            raise Declined("what its code reads changes too often")
        probe = _probe(form, (*inputs, *own_tensors(module).values()))
        configuration, found = self._trace(module, probe)
        parameters = _parameters(configuration, module, form, inputs)
        if parameters is not None and _probe(form, inputs + parameters) != probe:  # it reads other tensors than its own
            configuration, found = self._trace(module, _probe(form, inputs + parameters))
            parameters = _parameters(configuration, module, form, inputs)
        self._traces += parameters is None or all(each.configuration is not configuration for each in self._recent)
        if parameters is None:
            raise Declined("its code asks about something that is otherwise in a trace, such as inference mode")
        if reason := interception(inputs + parameters):
            raise Declined(reason)
        configuration.confirmed[_kind(form, inputs + parameters)] = found
        return configuration, parameters

    def _trace(self, module: nn.Module, probe: Probe) -> tuple[Configuration, Match | str]:
        """Traces the module as it is really called: its code may branch on the device, dtypes or autocast."""
        general = next((each.configuration.match for each in self._recent if each.configuration.match), None)
        try:
            for match in matches(module, probe, general.recipe if general else None):
                if match.exact_gradients or not match.recipe.has_backward:
                    return configuration_for(module, match.guard), match
        except Unrecognised as failure:
            if failure.guard is None:
                raise
            return configuration_for(module, failure.guard), str(failure)
        reason = "gradients are needed, and autograd rounds this module's in a way that no backward kernel does"
        return configuration_for(module, match.guard), reason

    def _choose(self, module: nn.Module, configuration: Configuration, form: int, tensors: Sequence[Tensor]) -> Route:
        _require_rows(form, tensors)
        match = configuration.confirmed.get(_kind(form, tensors))
        if match is None:
            raise _Untraced
        if isinstance(match, str):
            raise Declined(match)
        if match.reads_sizes:
            require_same_at_full_size(module, match, _probe(form, tensors), tensors[0].shape)

        inputs, results = FORMS[form][:2]
        names, (numerics, backend) = (*inputs, *("weight", "bias")[: len(match.parameters)]), self.options
        task = Task(match.recipe, match.eps, names, results, backend=backend, exact=numerics == "exact")
        route = choose_route(task, tensors, partial(_stock, module), match.saved)
        if "residual" in inputs:
            route.label += " with add"
        return route


def _parameters(
    configuration: Configuration, module: nn.Module, form: int, inputs: tuple[Any, ...]
) -> tuple[Tensor, ...] | None:
    return configuration.guard.operands(type(module).forward, (module, *inputs[: FORMS[form].argument_count]), {})


def _require_rows(form: int, tensors: Sequence[Tensor]) -> None:
    x = tensors[0]
    if "residual" in FORMS[form].inputs and x.shape != tensors[1].shape:
        raise Declined("its operands broadcast")
    for tensor in tensors:
        if tensor.dtype not in FLOAT_DTYPES:
            raise Declined(f"there are no kernels for {tensor.dtype}, only float32, float16 and bfloat16")
    if x.ndim == 0 or x.numel() == 0:
        raise Declined("the input has no rows")


def _probe(form: int, tensors: Sequence[Tensor]) -> Probe:
    names, x = FORMS[form].inputs, tensors[0]
    row_ndim = max([1, *(parameter.ndim for parameter in tensors[len(names) :])])
    dtypes = tuple(tensor.dtype for tensor in tensors[: len(names)])
    if "residual" in names:
        dtypes = (torch.promote_types(*dtypes),)
    return Probe(x.device, probe_shape(x.ndim, x.shape[-row_ndim:]), dtypes, gradients=needs_gradients(tensors))


def _kind(form: int, tensors: Sequence[Tensor]) -> Hashable:
    """All that code may branch on without its guard knowing."""
    parameters = tuple((type(each), each.shape, each.dtype) for each in tensors[len(FORMS[form].inputs) :])
    return _probe(form, tensors), parameters, autocast_dtype(tensors[0].device.type)


def _stock(module: nn.Module, x: Tensor, residual: Tensor | None = None, **others: Tensor) -> dict[str, Tensor]:
    total = x if residual is None else x + residual
    gate = (others["gate"],) if "gate" in others else ()
    return {"sum": total, "output": type(module).forward(module, total, *gate)}
