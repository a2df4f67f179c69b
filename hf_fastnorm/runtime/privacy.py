"""Finds out whether anything but our node can see an input's gradient. If not, the backward pass may save work."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .shortcut import Operands

nodes_made: Callable[[], int] = torch._C._autograd._get_sequence_nr
# False where chosen gradients are asked for, and one of those could be the input's.
_is_whole_pass: Callable[[], bool] = torch.autograd._is_checkpoint_valid


class Life:
    """An input is private if it was gone before anything else was computed that needs gradients.

    Nothing later can then have used it, so no gradient reaches it ahead of ours.
    """

    def __init__(self, tensor: Tensor, operands: Operands, ends: list[int]) -> None:
        """`ends` will get what `nodes_made` gives at the end of the call."""
        self._ends, self._deaths = ends, list[int]()
        if sum(each is tensor for each in operands) == 1:
            self._reference = weakref.ref(tensor, partial(_note_death, self._deaths))

    @property
    def was_private(self) -> bool:
        return self._deaths == self._ends


def _note_death(deaths: list[int], reference: Any) -> None:
    deaths.append(nodes_made())


class Heads:
    """For an input that `view` may have split into heads, as it does the queries before their norm.

    That view's backward pass copies a gradient whose heads lie apart. Our kernel can "pack" it instead: write it as
    that copy would be laid out.
    """

    def __init__(self, tensor: Tensor, operands: Operands, ends: list[int]) -> None:
        view: Any = tensor.grad_fn
        joined = (*tensor.shape[:-2], tensor.shape[-2:].numel())
        is_split = view is not None and view.name() == "ViewBackward0" and view._saved_self_sym_sizes == joined
        self._life, self._hooks = None, list[dict[int, Any]]()
        if is_split and (base := tensor._base) is not None and base.grad_fn is not None:
            self._life = Life(tensor, operands, ends)
            registers = tensor.register_hook, view.register_prehook, view.register_hook, base.register_hook
            self._hooks = [_hooks_of(register) for register in registers]

    @property
    def may_be_packed(self) -> bool:
        """Ask during the backward pass."""
        is_unseen = self._life is not None and self._life.was_private and not any(self._hooks)
        return is_unseen and _is_whole_pass()


def _hooks_of(register: Callable[..., Any]) -> dict[int, Any]:
    """The dict that holds the hooks, later ones too. Only a handle leads to it, so a dummy is added and removed."""
    with register(lambda *_: None) as handle:
        hooks: dict[int, Any] = handle.hooks_dict_ref()
    return hooks
