"""Picks the back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from ..errors import BackendFailure, Declined, Mismatch, NotNow, warn_once
from . import cpu, cuda, selfcheck, stepcheck, triton
from .interface import Backend, Kernel, Task

Made = TypeVar("Made")

# "auto" tries them in this order.
BACKENDS: dict[str, Backend] = {"cuda": cuda, "cpu": cpu, "triton": triton}
NUMERICS = ("exact", "batch_invariant")


def check_options(numerics: str, backend: str) -> None:
    if numerics not in NUMERICS:
        raise ValueError(f"numerics must be one of {NUMERICS}, not {numerics!r}")
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be one of {('auto', *BACKENDS)}, not {backend!r}")
    if backend != "auto" and (reason := BACKENDS[backend].missing()):
        raise RuntimeError(f"the {backend} back end cannot run: {reason}")


def check_device(backend: str, device: torch.device) -> None:
    if backend != "auto" and not BACKENDS[backend].serves(device):
        raise RuntimeError(f'the {backend} back end cannot run tensors on {device}: move them, or use backend="auto"')


def missing_on(device: torch.device) -> str | None:
    """Why no back end can run on this device, if none can."""
    reasons = [backend.missing() for backend in BACKENDS.values() if backend.serves(device)]
    if not reasons:
        return f"there are no kernels for {device.type} tensors"
    return "; ".join(reason for reason in reasons if reason) if all(reasons) else None


def checked_kernel(backend: Backend, task: Task) -> Kernel:
    kernel = backend.build(task)
    selfcheck.require_equal(kernel, task)
    stepcheck.require_equal_steps(backend, task)
    return kernel


def first_that_serves(device: torch.device, choice: str, make: Callable[[Backend], Made]) -> Made:
    """What `make` gives for the first back end for which it does not raise `Declined`."""
    check_device(choice, device)
    # As text: a kept exception would hold this frame, and so the model, until the collector runs.
    failures, refusals = [], []
    for backend in BACKENDS.values():
        if not backend.serves(device) or choice not in ("auto", backend.NAME):
            continue
        try:
            if reason := backend.missing():
                raise BackendFailure(reason)
            return make(backend)
        except NotNow:
            raise
        except BackendFailure as failure:
            if choice != "auto":
                raise RuntimeError(f"the {backend.NAME} back end cannot run: {failure}") from failure
            warn_once(backend.NAME, f"not using the {backend.NAME} back end: {failure}. Results stay correct.")
            failures.append(str(failure))
            if isinstance(failure, Mismatch):
                break  # the next back end sums in the same order
        except Declined as refusal:
            refusals.append(str(refusal))
    raise Declined((failures or refusals or [str(missing_on(device))])[0])
