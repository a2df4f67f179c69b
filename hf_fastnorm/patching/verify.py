"""Runs a model patched and as stock, and compares what comes out."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import describe, raise_if_foreign
from . import bypass, counts
from .attach import is_patched
from .mistakes import mistake_in_call, mistake_in_work, require_module, require_untimed, require_work
from .model import is_disabled, patch_model, unpatch_model
from .outcomes import Outcome, copied, differences, leaves_in, tensors_in
from .patch import patch_of
from .replay_report import Replays
from .report import report
from .snapshot import Snapshot
from .timing import Timed, Timing, time_in_pairs

Model = TypeVar("Model", bound=nn.Module)

_RESULT = "result"


@dataclass(frozen=True, repr=False)
class Verification:
    identical: bool
    max_abs_diff: float
    first_difference: str | None  # the first output that differs, and where
    stock_repeats: bool  # False if stock does not even repeat its own output
    kernel_calls: int = 0  # in the patched run, forward and backward
    _why_no_kernel: str | None = field(default=None, compare=False)
    _timing: Timing | None = field(default=None, compare=False)
    _has_hub_kernels: bool = field(default=False, compare=False)  # that the patch has taken over

    @property
    def speedup(self) -> float:
        """Stock's time over ours, once warm. Exactly 1.0 if the difference could be noise."""
        return self._timed().speedup

    @property
    def spread(self) -> tuple[float, float]:
        """The range in which the true speed-up lies, with at least 96% confidence."""
        return self._timed().spread

    def _timed(self) -> Timing:
        if self._timing is None:
            raise AttributeError("nothing was timed: use compare(model, work, timed=True)")
        return self._timing

    def __bool__(self) -> bool:
        return self.identical

    def __str__(self) -> str:
        verdict = (
            "identical" if self.identical else f"different, by up to {self.max_abs_diff:.3g}: {self.first_difference}"
        )
        if not self.stock_repeats:
            verdict += "; stock does not repeat its own output, so this says nothing about the patch"
        if self._why_no_kernel:
            verdict += f"; but no kernel ran: {self._why_no_kernel}"
        if self._has_hub_kernels:
            verdict += "; stock is the model's own PyTorch code, not the model as loaded, with its Hub kernels"
        if self._timing is None:
            return verdict
        return f"Outputs: {verdict} (kernel calls in a run: {self.kernel_calls:,})\n{self._timing}"

    def __repr__(self) -> str:
        return str(self) if self._timing else f"<{self} (kernel calls: {self.kernel_calls:,})>"


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Compares `model(*args, **kwargs)` patched and as stock. The model and the random state end as they began.

    A model that is not patched is compared with what `patch_model` would make of it. Stock is the model's own PyTorch
    code, also where the patch has replaced a Hub kernel.
    """
    require_module(model)
    require_untimed(model, kwargs)
    run = partial(_call, model, args, kwargs)
    with _patched(model):
        try:
            stock = _stock(model, run)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise_if_foreign(error)
            if mistake := mistake_in_call(model, args, kwargs):
                raise TypeError(f"{mistake} (the model raised {describe(error).rstrip(': ')})") from error
            raise
        return _verdict(model, run, *stock)


def compare(model: Model, work: Callable[[Model], Any], *, timed: bool = False) -> Verification:
    """As `verify`, for any `work(model)`, such as `generate()` or a training step. It runs three times.

    It compares what `work` returns, the gradients that it leaves, and the weights and buffers that it changes.
    Each run starts from the same model and random state, and both end as they began. So `work` must itself make
    whatever else it changes, such as an optimiser or a cache.

    With `timed`, it goes on to warm the patch up and to time the two sides in turn, which takes 18 runs or more.
    The result then has a `.speedup`. Print it for the spread and the first run's cost.
    """
    require_module(model)
    require_work(model, work)
    if not isinstance(timed, bool):
        raise TypeError(f"timed must be True or False, not {timed!r}")
    with _patched(model):
        if timed:
            return _timed_verdict(model, partial(_finished, work))
        run = partial(_do, model, partial(_finished, work), Snapshot(model))
        return _verdict(model, run, *_stock(model, run))


def _timed_verdict(model: nn.Module, work: Callable[[Any], Any]) -> Verification:
    snapshot, timed = Snapshot(model), Timed(work, (each.device for each in model.parameters()))
    run = partial(_do, model, timed, snapshot)
    stock = _stock(model, run)
    stock_seconds = timed.seconds
    cold = _verdict(model, run, *stock)
    changes_tensors = not all(path.startswith(_RESULT) for path in stock[0])

    def turn(is_stock: bool) -> float:
        with _suspended(model) if is_stock else nullcontext(), _keeping_random_state():
            timed(model)
        # Otherwise what a first call sets up must stay, such as Transformers' hooks, or no run would be a later one.
        if changes_tensors:
            snapshot.restore()
        return timed.seconds

    may_differ = bool(counts.patches_in(model))
    try:
        timing = time_in_pairs(partial(turn, True), partial(turn, False), stock_seconds, timed.seconds, may_differ)
    finally:
        snapshot.restore()
    # Only a warm run shows the bits of all that was timed.
    return replace(_verdict(model, run, *stock) if cold else cold, _timing=timing)


def _stock(model: nn.Module, run: Callable[[], Outcome]) -> tuple[Outcome, bool]:
    """Stock's outcome, and whether a second run repeats it."""
    with _suspended(model):
        stock = run()
        return stock, not any(differences(stock, run()))


def _verdict(model: nn.Module, run: Callable[[], Outcome], stock: Outcome, stock_repeats: bool) -> Verification:
    patches = [patch for _, patch in counts.patches_in(model).values()]
    Replays(model).settle()
    before = counts.totals(patch.regions for patch in patches)
    unequal = list(differences(stock, run()))
    Replays(model).settle()
    after = counts.totals(patch.regions for patch in patches)
    kernel_calls = after.by_backend.total() - before.by_backend.total()
    return Verification(
        identical=not unequal,
        max_abs_diff=max((size for _, size in unequal), default=0.0),
        first_difference=unequal[0][0] if unequal else None,
        stock_repeats=stock_repeats,
        kernel_calls=kernel_calls,
        _why_no_kernel=None if kernel_calls else _why_no_kernel(model, after.fallbacks - before.fallbacks),
        _has_hub_kernels=any(patch.displaced or patch.displaced_functions for patch in patches),
    )


def _why_no_kernel(model: nn.Module, fallbacks: Counter[str]) -> str:
    if fallbacks:
        return fallbacks.most_common(1)[0][0]
    found = report(model).to_dict()
    if found["bypassed_by_compile"]:
        return bypass.BYPASSED
    if found["regions"]:
        return "no patched part of this model was called"
    return "HF_FASTNORM_DISABLE is set" if is_disabled() else "nothing in the model is patched"


@contextmanager
def _patched(model: nn.Module) -> Iterator[None]:
    """Patches the model for a while, unless it is patched already."""
    if is_patched(model):
        yield
        return
    patch_model(model)
    try:
        yield
    finally:
        unpatch_model(model)


@contextmanager
def _suspended(model: nn.Module) -> Iterator[None]:
    """For a while, every patched module runs its class's `forward`. Its traces and plans are kept."""
    patches = {module: patch for module in model.modules() if (patch := patch_of(module))}
    calls = {module: vars(module).get("_call_impl") for module in patches}
    for module, patch in patches.items():
        patch.active = False
        if getattr(calls[module], "__self__", None) is patch:  # left in place, it would add up to 6% to stock's time
            del vars(module)["_call_impl"]
    try:
        yield
    finally:
        for module, patch in patches.items():
            if patch_of(module) is patch:
                patch.active = True
                if calls[module] is not None:
                    vars(module).setdefault("_call_impl", calls[module])


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    # A call may change its arguments (a cache, a feature dict), and in training mode running statistics too.
    args, kwargs = copied(args), copied(kwargs)
    buffers = [
        (buffer, buffer.clone())
        for module in model.modules()
        if module.training
        for buffer in module.buffers(recurse=False)
    ]
    with torch.no_grad(), _keeping_random_state():
        try:
            outcome: Outcome = {path: tensor.clone() for path, tensor in tensors_in(model(*args, **kwargs), "output")}
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
    if not outcome:
        raise ValueError("the model's output holds no tensor to compare")
    return outcome


def _finished(work: Callable[[Model], Any], model: Model) -> Any:
    try:
        result = work(model)
        return list(result) if isinstance(result, Iterator) else result  # or a generator's work is never done
    except AttributeError as error:
        if mistake := mistake_in_work(error):
            raise TypeError(mistake) from error
        raise


def _do(model: Model, work: Callable[[Model], Any], snapshot: Snapshot) -> Outcome:
    try:
        with _keeping_random_state():
            result = work(model)
        # On the host, since the next run needs the device's memory for its own gradients.
        outcome = {
            path: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
            for path, leaf in (*leaves_in(result, _RESULT), *snapshot.changes())
        }
    finally:
        snapshot.restore()
    if not outcome:
        raise ValueError("there is nothing to compare: work returned no tensor, number or text, and left no gradient")
    return outcome
