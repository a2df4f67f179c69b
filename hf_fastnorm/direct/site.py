"""Runs a recipe eagerly: on a kernel if one covers the call, else in PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..backends import selection
from ..errors import raise_if_foreign
from ..runtime.inline_cache import Operands
from ..runtime.operands import interception
from ..runtime.planner import Options
from ..runtime.plans import Decompositions
from ..runtime.region import FunctionRegion
from . import checks
from .request import INPUTS, Names, Request, evaluate

# What is traced in the place of a request's numbers. They are exact in float32, and no recipe has them otherwise.
EPS_PROBE, SCALE_PROBE = 77 / 2**20, 77 / 2**6

MAX_SITES = 1024

_requires_grad = attrgetter("requires_grad")

calls: Counter[str] = Counter()  # how calls were served, in the words of `report`


@lru_cache(MAX_SITES)
def _decompositions(
    function: Callable[..., Operands], request: Request, names: Names, results: Names
) -> Decompositions:
    return {}


def region_of(
    function: Callable[..., Operands], request: Request, names: Names, results: Names, **options: Any
) -> FunctionRegion:
    """For `function(request, names, results, *tensors)`. Requests that differ only in numbers are decomposed once."""
    general = request._replace(eps=EPS_PROBE, scale=SCALE_PROBE)
    return FunctionRegion(
        partial(function, general, names, results),
        len(names) + options.get("target_count", 0),
        Options(request.numerics, request.backend),
        calls,
        decompositions=_decompositions(function, general, names, results),
        numbers={EPS_PROBE: float(request.eps), SCALE_PROBE: request.scale},
        **options,
    )


class DirectSite:
    """All calls with one request and these operands: inputs, then any targets. Each shape is checked once."""

    def __init__(self, request: Request, names: Names, results: Names) -> None:
        selection.check_options(request.numerics, request.backend)
        checks.require_eps(request.eps)
        self._request, self._names = request, names
        self._inputs = tuple(name for name in names if name in INPUTS)
        targets = names[len(self._inputs) :]
        self._results = targets or results
        self._region = region_of(
            evaluate, request, self._inputs, self._results, check=self._check, target_count=len(targets)
        )

    def allocating(self, tensors: Operands) -> Sequence[Tensor]:
        return self._region.call(tensors) or self._evaluate(tensors)

    def writing(self, tensors: Operands) -> None:
        inputs, targets = tensors[: len(self._inputs)], tensors[len(self._inputs) :]
        intercepted = interception(tensors)
        if not intercepted:
            checks.require_separate(self._names, inputs, targets)
        if intercepted or (torch.is_grad_enabled() and True in map(_requires_grad, tensors)):
            checks.require_valid(self._request, self._names, tensors)
            with torch.no_grad():  # at most the weight asks for a gradient, and it gets none
                self._write(inputs, targets)
        else:
            self._write(inputs, targets)

    def _write(self, inputs: Operands, targets: Operands) -> None:
        # The inline cache does not take one tensor object twice.
        read = {*map(id, inputs)}
        distinct = tuple([each.detach() if id(each) in read else each for each in targets])
        if self._region.call(inputs + distinct) is not None:
            torch.autograd.graph.increment_version(targets)
            return
        for target, result in zip(targets, self._evaluate(inputs + targets), strict=True):
            target.copy_(result)

    def _evaluate(self, tensors: Operands) -> Operands:
        checks.require_valid(self._request, self._names, tensors)
        return evaluate(self._request, self._inputs, self._results, *tensors[: len(self._inputs)])

    def _check(self, tensors: Operands) -> None:
        checks.require_valid(self._request, self._names, tensors)
        selection.check_device(self._request.backend, tensors[0].device)


_sites = lru_cache(MAX_SITES)(DirectSite)


def site(request: Request, names: Names, results: Names) -> DirectSite:
    try:
        return _sites(request, names, results)
    except TypeError as error:
        raise_if_foreign(error)
    return DirectSite(request, names, results)  # an argument that cannot be hashed gets the error that names it
