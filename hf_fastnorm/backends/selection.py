"""Picks the back end for a variant."""

from __future__ import annotations

import torch

from . import cpu, cuda, selfcheck, triton
from .errors import BackendFailure, Declined, Mismatch, NotNow, warn_once
from .variant import Backend, Kernel, Variant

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


def checked_kernel(variant: Variant, rows: int, device: torch.device, choice: str) -> tuple[str, Kernel]:
    """A kernel that has passed its self-check, and its back end's name."""
    check_device(choice, device)
    if choice == "triton" and variant.backward:
        choice = "auto"  # it has no backward of its own
    candidates = [
        backend for backend in BACKENDS.values() if backend.serves(device) and choice in ("auto", backend.NAME)
    ]

    refusals: list[Declined] = []
    for backend in candidates:
        try:
            if reason := backend.missing():
                raise BackendFailure(reason)
            kernel = backend.build(variant, rows, device)
            selfcheck.require_equal(kernel, variant, rows, device)
        except NotNow:
            raise
        except BackendFailure as failure:
            if choice != "auto":
                raise RuntimeError(f"the {backend.NAME} back end cannot run: {failure}") from failure
            warn_once(backend.NAME, f"not using the {backend.NAME} back end: {failure}. Results stay correct.")
            refusals.append(failure)
            if isinstance(failure, Mismatch):
                break  # the next back end sums in the same order
        except Declined as refusal:
            refusals.append(refusal)
        else:
            return backend.NAME, kernel
    failures = [refusal for refusal in refusals if isinstance(refusal, BackendFailure)]
    raise Declined(str((failures or refusals or [missing_on(device)])[0]))
