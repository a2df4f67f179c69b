"""What like norms share: all that was learnt of their code while one guard held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from ..backends.routing import Routes
from ..runtime.guard import Guard
from .recognise import Match, own_tensors, recognise
from .shortcut import Shortcuts

MOST_GROUPS = 256  # of like modules
MOST_IN_A_GROUP = 16

_ANY_INPUT = torch.empty(0, device="meta")


class Configuration:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard  # its operands are the weight and the bias
        self.match: Match | None = None  # what the code computes in general, once `patch_model` or `report` has asked
        self.confirmed: dict[Hashable, Match | str] = {}  # by kind of call: what it computes, or why that is no use
        self.routes: defaultdict[Hashable, Routes] = defaultdict(dict)  # by options and form
        self.shortcuts: dict[Hashable, list[Shortcuts | None]] = {}  # by options, for each form


@lru_cache(MOST_GROUPS)
def _group(class_and_shapes: Hashable) -> list[Configuration]:
    return []


def shared_with(module: nn.Module) -> list[Configuration]:
    """The configurations of modules with this one's class and shapes, the newest first."""
    shapes = tuple((name, tensor.shape) for name, tensor in own_tensors(module).items() if not tensor.is_nested)
    cls: Any = type(module)  # mypy does not see that a class of modules can be hashed
    return _group((cls, shapes))


def configuration_for(module: nn.Module, guard: Guard) -> Configuration:
    """The one with this guard, which a trace of the module gave."""
    group = shared_with(module)
    for known in tuple(group):
        if known.guard.operand_slots == guard.operand_slots and known.guard.checks_the_same_as(guard):
            return known
    configuration = Configuration(guard)
    group[:] = [configuration, *group][:MOST_IN_A_GROUP]
    return configuration


def recognised(module: nn.Module) -> tuple[Configuration, Match]:
    """What the module computes as it is now. Raises `Unrecognised`."""
    for known in tuple(shared_with(module)):
        arguments = (module, *[_ANY_INPUT] * (known.guard.argument_count - 1))
        if known.match and known.guard.operands(type(module).forward, arguments, {}) is not None:
            return known, known.match
    match = recognise(module)
    configuration = configuration_for(module, match.guard)
    configuration.match = match
    return configuration, match
