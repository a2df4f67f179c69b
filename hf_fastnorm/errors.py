"""Why a call does not run on a kernel."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Declined(Exception):
    """No kernel covers this call. The message tells the user why."""


class NotNow(Declined):
    """The same call may be covered later, so this answer must not be remembered."""


class BackendFailure(Declined):
    """The back end ought to cover the call, but cannot run here."""


class Mismatch(BackendFailure):
    """A kernel failed its self-check."""


@contextmanager
def declining(what: str) -> Iterator[None]:
    """Around work on probes. Whatever goes wrong there, the original code can still run."""
    try:
        yield
    except (Declined, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:120]
        raise Declined(f"{what} ({type(error).__name__}: {cause})") from error


_warned: dict[str, object] = {}


def warn_once(topic: str, message: str) -> None:
    token = object()
    if _warned.setdefault(topic, token) is token:  # atomic, so two threads cannot both warn
        warnings.warn(f"hf_fastnorm: {message}", RuntimeWarning, stacklevel=2)
