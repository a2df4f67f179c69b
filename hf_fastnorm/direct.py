"""Runs a named recipe eagerly for `ops` and `serving`: on a kernel if one covers the call, else in PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import checks
from .autograd import choose_route
from .backends import selection
from .backends.plan import Task, make_plan
from .backends.routing import FALLBACK, Route, Router, Routes, interception
from .recipe import NAMED_RECIPES
from .runtime import checkpoints

INPUTS = ("x", "residual", "weight", "bias", "row_scale")
TARGETS = ("output", "sum")

calls: Counter[str] = Counter()  # how calls were served, in the words of `report`


class Request(NamedTuple):
    """All of a call but its tensors, in types that a registered operator can take."""

    recipe: str
    eps: float
    scale: float = 1.0
    measured_width: int | None = None
    same_dtype: bool = False  # all tensors but the weight and the scale must have one dtype
    numerics: str = "exact"
    backend: str = "auto"


def task_of(request: Request, names: tuple[str, ...], results: tuple[str, ...]) -> Task:
    """`names` are those of the given tensors: the inputs, then the targets."""
    checks.require_eps(request.eps)
    recipe = NAMED_RECIPES[request.recipe]
    if request.measured_width is not None:
        recipe = recipe._replace(measured_width=request.measured_width)
    inputs = tuple(name for name in names if name in INPUTS)
    exact = request.numerics == "exact"
    return Task(recipe, request.eps, inputs, results, names[len(inputs) :], request.scale, request.backend, exact)


def check(task: Task, same_dtype: bool, tensors: Sequence[Tensor]) -> None:
    operands = dict(zip(task.inputs + task.targets, tensors, strict=True))
    checks.require_tensors(operands)
    checks.require_consistent(task.recipe, operands, same_dtype)
    if task.targets:
        checks.require_no_gradients(operands)


class Site:
    """All calls of one task. Their shapes and dtypes are checked once, when a route is chosen."""

    def __init__(self, request: Request, names: tuple[str, ...], results: tuple[str, ...]) -> None:
        selection.check_options(request.numerics, request.backend)
        self._task, self._same_dtype = task_of(request, names, results), request.same_dtype
        self._router = Router(calls)
        self._routes: Routes = {}

    def allocating(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        if (hooks := checkpoints.saving_hooks()) is None:
            results = self._launch(tensors)
        else:
            skip = partial(calls.update, [FALLBACK + checkpoints.NOT_IN_FORWARD])
            results = checkpoints.as_in_forward(hooks, partial(self._launch, tensors), skip)
        if results is None:
            evaluated = self._evaluate(tensors)
            results = [evaluated[name] for name in self._task.results]
        return results

    def writing(self, tensors: tuple[Tensor, ...]) -> None:
        task = self._task
        inputs = dict(zip(task.inputs, tensors, strict=False))
        targets = dict(zip(task.targets, tensors[len(inputs) :], strict=True))
        if not interception(tensors):
            checks.require_separate(inputs, targets)
        if self._launch(tensors) is not None:
            torch.autograd.graph.increment_version(tensors[len(inputs) :])
            return
        check(task, self._same_dtype, tensors)
        with torch.no_grad():
            evaluated = self._evaluate(tensors)
            for name, target in targets.items():
                target.copy_(evaluated[name])

    def _launch(self, tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
        results = self._router.repeat(tensors)
        return self._router.run(tensors, self._routes, self._choose) if results is None else results

    def _evaluate(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        check(self._task, self._same_dtype, tensors)
        return self._task.evaluate(**dict(zip(self._task.inputs, tensors, strict=False)))

    def _choose(self, tensors: Sequence[Tensor]) -> Route:
        check(self._task, self._same_dtype, tensors)
        selection.check_device(self._task.backend, tensors[0].device)
        return Route.of(make_plan(self._task, tensors)) if self._task.targets else choose_route(self._task, tensors)


_sites = lru_cache(maxsize=1024)(Site)


def site(request: Request, names: tuple[str, ...], results: tuple[str, ...]) -> Site:
    try:
        return _sites(request, names, results)
    except TypeError:
        pass
    return Site(request, names, results)  # an argument that cannot be hashed gets the error that names it
