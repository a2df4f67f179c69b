"""Saved-tensor hooks: which ones a kernel may run under, and how a checkpoint's recomputation takes its forward path.

A kernel and the original code save different tensors, and `torch.utils.checkpoint` raises if the two passes differ.
They would, whenever something keeps a kernel from running in only one of them: a FLOP counter, say.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .. import _compat

NOT_IN_FORWARD = "it is recomputing a checkpoint whose forward pass ran no kernel here"
UNKNOWN_HOOKS = "saved-tensor hooks are on, and would be given other tensors than stock saves"

# Where the hooks come from that give a tensor back as it was: a checkpoint's, `save_on_cpu`'s, and the one that `check`
# counts memory with.
_LOSSLESS = ("torch.utils.checkpoint", "torch.autograd.graph", "hf_fastnorm.cli.work")
_JOURNAL = "_fastnorm_journal"  # on a checkpoint's frame


class JournalEntry(NamedTuple):
    """Where the forward pass notes one decision. It goes by who decides, and by how many tensors were saved before."""

    journal: dict[Hashable, Any]
    key: Hashable
    is_recomputing: bool

    @property
    def is_binding(self) -> bool:
        return self.is_recomputing and self.key in self.journal

    def read(self) -> Any:
        return self.journal[self.key]

    def write(self, decision: Any) -> None:
        if not self.is_recomputing:
            self.journal[self.key] = decision


def saving_hooks() -> tuple[Callable[..., Any], ...] | None:
    """The innermost saved-tensor hooks, if gradients are on. A checkpoint shows itself only by these."""
    return _compat.top_saved_tensors_default_hooks(True) if torch.is_grad_enabled() else None


def has_unknown_hooks() -> bool:
    """Whether saved tensors might come back changed, as when they are compressed."""
    hooks = saving_hooks()
    return hooks is not None and any(getattr(hook, "__module__", None) not in _LOSSLESS for hook in hooks)


def entry_for(decider: Hashable) -> JournalEntry | None:
    """None outside a checkpoint."""
    pack = (hooks := saving_hooks()) and inspect.unwrap(hooks[0])
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None
    cells = zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    if "frame" in held:
        return JournalEntry(
            vars(held["frame"]).setdefault(_JOURNAL, {}), (decider, len(held["frame"].weak_holders)), False
        )
    frame = held["target_frame_ref"]() if "target_frame_ref" in held else None
    return frame and JournalEntry(getattr(frame, _JOURNAL, {}), (decider, frame.recomp_counter[held["gid"]]), True)
