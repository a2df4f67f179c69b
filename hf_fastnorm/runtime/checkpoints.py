"""Makes a checkpoint's recomputation take the path that its forward pass took.

A kernel and the original code save different tensors, and `torch.utils.checkpoint` raises if the two passes differ.
They would, whenever something keeps a kernel from running in only one of them: a FLOP counter, say.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .modes import without_modes

Results = TypeVar("Results")

NOT_IN_FORWARD = "it is recomputing a checkpoint whose forward pass ran no kernel here"

_JOURNAL = "_fastnorm_journal"  # on a checkpoint's frame: whether a kernel ran, by how many tensors were saved before
_autograd: Any = torch._C._autograd


def saving_hooks() -> tuple[Callable[..., Any], ...] | None:
    """The innermost saved-tensor hooks, if gradients are on. A checkpoint shows itself only by these."""
    return _autograd._top_saved_tensors_default_hooks(True) if torch.is_grad_enabled() else None


def as_in_forward(
    hooks: tuple[Callable[..., Any], ...], launch: Callable[[], Results | None], on_skip: Callable[[], None]
) -> Results | None:
    """`launch()`, which gives None if no kernel ran. Where the forward pass ran none, it calls `on_skip` instead."""
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or not inspect.isfunction(pack):
        return launch()
    cells = zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}

    if "frame" in held:
        position = len(held["frame"].weak_holders)
        results = launch()
        vars(held["frame"]).setdefault(_JOURNAL, {})[position] = results is not None
        return results

    frame = held["target_frame_ref"]() if "target_frame_ref" in held else None
    journal = getattr(frame, _JOURNAL, None)
    ran = journal.get(frame.recomp_counter[held["gid"]]) if frame and journal else None
    if ran is None:
        return launch()
    if not ran:
        on_skip()
        return None
    with without_modes():
        return launch()
