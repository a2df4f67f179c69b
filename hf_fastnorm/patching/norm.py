"""What a patched norm does when it is called."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..autograd import choose_route, needs_gradients
from ..backends.errors import Declined, NotNow
from ..backends.plan import Task
from ..backends.routing import FALLBACK, Route, Router, autocast_dtype
from ..recipe import FLOAT_DTYPES
from .recognise import (
    Match,
    Probe,
    input_parameters,
    matches,
    own_tensors,
    probe_shape,
    recognise,
    require_same_at_full_size,
)
from .shortcut import Shortcuts, with_route

NOT_FUSED = "add not fused: "


class Options(NamedTuple):
    numerics: str
    backend: str


class Form(NamedTuple):
    """A way to call a norm: its tensors before the parameters, and the results."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]


PLAIN, GATED, ADDED, ADDED_KEEPING_SUM = range(4)
FORMS = (
    Form(("x",), ("output",)),
    Form(("x", "gate"), ("output",)),
    Form(("x", "residual"), ("output",)),
    Form(("x", "residual"), ("output", "sum")),
)


class Configuration:
    """What all modules of one class, with the same settings, have in common."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.confirmed: dict[Hashable, Match | str] = {}
        self.routes: defaultdict[tuple[Options, int], dict[Hashable, Route]] = defaultdict(dict)
        self.shortcuts: defaultdict[Options, list[Shortcuts]] = defaultdict(lambda: [()] * len(FORMS))


_configurations: defaultdict[tuple[Any, ...], list[Configuration]] = defaultdict(list)


def configuration_of(module: nn.Module, original: type[nn.Module]) -> Configuration:
    """Raises `Unrecognised`."""
    shapes = tuple((name, tensor.shape) for name, tensor in own_tensors(module).items())
    known = _configurations[original, shapes]
    for configuration in known:
        if configuration.match.settings.hold_for(module, original):
            return configuration
    known.append(Configuration(recognise(module, original)))
    return known[-1]


class NormPatch:
    """The state of one patched norm. It holds no reference to the module, whose copies may share it."""

    def __init__(self, original: type[nn.Module], options: Options, configuration: Configuration | None = None) -> None:
        self.original, self.options, self.configuration = original, options, configuration
        self.calls: Counter[str] = Counter()
        self.routers = self._fresh_routers()
        self.shortcuts: list[Shortcuts] = configuration.shortcuts[options] if configuration else [()] * len(FORMS)
        self._input_parameters = input_parameters(original.forward)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """A call of `forward`, with whatever arguments."""
        if len(args) == 1 and not kwargs:
            return self.run(module, PLAIN, args)
        declared = self._input_parameters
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

    def run(self, module: nn.Module, form: int, tensors: tuple[Any, ...]) -> list[Tensor] | None:
        """The results, or None if the original code must run."""
        configuration = self.configuration
        if configuration is None or not configuration.match.settings.hold_for(module, self.original):
            configuration = self._reconfigure(module)
            if configuration is None:
                return None
        held = module._parameters
        for name in configuration.match.parameters:
            tensors += (held[name] if name in held else getattr(module, name, None),)
        router = self.routers[form]
        results = router.repeat(tensors) or router.run(
            tensors, configuration.routes[self.options, form], partial(self._choose, module, configuration, form)
        )
        shortcuts, input_count = configuration.shortcuts[self.options], len(FORMS[form].inputs)
        shortcuts[form] = with_route(shortcuts[form], router.last, configuration.match, self.original, input_count)
        return results

    def _fresh_routers(self) -> list[Router]:
        # After a fused call is declined, the add runs by itself and the norm is called as usual.
        return [Router(self.calls, NOT_FUSED if "residual" in form.inputs else FALLBACK) for form in FORMS]

    def _reconfigure(self, module: nn.Module) -> Configuration | None:
        try:
            configuration = configuration_of(module, self.original)
        except Declined as reason:
            self.calls[FALLBACK + str(reason)] += 1
            return None
        self.routers, self.configuration = self._fresh_routers(), configuration
        self.shortcuts = configuration.shortcuts[self.options]
        return configuration

    def _choose(self, module: nn.Module, configuration: Configuration, form: int, tensors: Sequence[Tensor]) -> Route:
        names = (*FORMS[form].inputs, *("weight", "bias")[: len(configuration.match.parameters)])
        operands = dict(zip(names, tensors, strict=True))
        if "residual" in operands and operands["x"].shape != operands["residual"].shape:
            raise Declined("its operands broadcast")
        match, (numerics, backend) = self._confirm(module, configuration, operands), self.options
        task = Task(match.recipe, match.eps, names, FORMS[form].results, backend=backend, exact=numerics == "exact")
        route = choose_route(task, tensors, partial(self._stock, module))
        if "residual" in operands:
            route.label += " with add"
        return route

    def _confirm(self, module: nn.Module, configuration: Configuration, operands: Mapping[str, Tensor]) -> Match:
        """Traces the module again as it is really called: its code may branch on the device, dtypes or autocast."""
        x, weight = operands["x"], operands.get("weight")
        for tensor in operands.values():
            if tensor.dtype not in FLOAT_DTYPES:
                raise Declined(f"there are no kernels for {tensor.dtype}, only float32, float16 and bfloat16")
        if x.ndim == 0 or x.numel() == 0:
            raise Declined("the input has no rows")
        dtype = torch.promote_types(x.dtype, operands.get("residual", x).dtype)
        shape = probe_shape(x.ndim, x.shape[-max(1, 0 if weight is None else weight.ndim) :])
        gate = (operands["gate"].dtype,) if "gate" in operands else ()
        probe = Probe(x.device, shape, (dtype, *gate), gradients=needs_gradients(list(operands.values())))

        parameters = tuple(
            (operands[name].shape, operands[name].dtype) for name in ("weight", "bias") if name in operands
        )
        key = (probe, parameters, autocast_dtype(x.device.type))
        if key not in configuration.confirmed:
            try:
                configuration.confirmed[key] = self._match(module, configuration.match, probe)
            except NotNow:
                raise
            except Declined as reason:
                configuration.confirmed[key] = str(reason)
        match = configuration.confirmed[key]
        if isinstance(match, str):
            raise Declined(match)
        if match.reads_sizes:
            require_same_at_full_size(module, self.original, probe, x.shape)
        return match

    def _match(self, module: nn.Module, general: Match, probe: Probe) -> Match:
        for match in matches(module, self.original, probe, general.recipe):
            if match.parameters != general.parameters or not match.settings.paths <= general.settings.paths:
                raise Declined("in this kind of call it reads other attributes")
            if match.exact_gradients or not match.recipe.has_backward:
                return match
        raise Declined("gradients are needed, and autograd rounds this module's in a way that no backward kernel does")

    def _stock(
        self, module: nn.Module, x: Tensor, residual: Tensor | None = None, **others: Tensor
    ) -> dict[str, Tensor]:
        total = x if residual is None else x + residual
        gate = (others["gate"],) if "gate" in others else ()
        return {"sum": total, "output": self.original.forward(module, total, *gate)}
