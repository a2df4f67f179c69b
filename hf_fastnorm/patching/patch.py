"""What a patched module carries (docs/architecture.md, Attaching)."""

from __future__ import annotations

import copy
import enum
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from operator import itemgetter
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from ..replay.replayer import Replayer
from ..replay.stack import Stack
from ..runtime.planner import Options
from ..runtime.plans import Wording
from ..runtime.region import Region
from .survey import likeness
from .syntax.find import Targets

STATE = "_fastnorm"  # a module holds its patch under this name, so rewritten code finds it on `self`
WHOLE_FORWARD = "forward"  # the name of a region that is all of a module's code


class Role(enum.Enum):
    NORM = "norm"  # its whole `forward` is a region
    ACTIVATION = "activation"  # likewise: one that is written as several operations
    BLOCK = "block"  # it has regions inside its `forward`
    OWN_CODE = "own code"  # an activation in a block's region, patched only to keep a Hub kernel off it


class Settings(NamedTuple):
    """All that it takes to patch a module again, and so what a pickle stores."""

    role: Role
    options: Options = Options()
    targets: Targets = Targets()  # of a block
    takes_hub_functions: bool = False  # the rotary functions that a block calls run their own code
    stack: Stack | None = None  # of a repeated layer that is replayed


class Patch:
    """One module's replacement `forward`, and the state of its regions: the pieces of its code that run on kernels.

    The module's `forward` is `function` bound to the patch. Bound to the module, it would make a reference cycle,
    and `del model` would not free the weights.
    """

    module: Callable[[], Any]  # a weak reference, set by `bind`

    def __init__(self, function: Callable[..., Any], settings: Settings, remake: Callable[[], Patch]) -> None:
        self.function = function  # shared by like modules, so that `torch.compile` compiles it once
        self.settings, self.role, self.options = settings, settings.role, settings.options
        self.regions: dict[Hashable, Region] = {}
        self.remake = remake  # gives a patch like this one that has not run yet
        self.active = True  # if not, `function` only runs the class's `forward`
        self.displaced: dict[str, Any] = {}  # the module's attributes that gave way to the patch
        self.rewritten: Any = None  # a block's `forward`, with calls of its sites
        self.fuses_add = False
        self.replayer: Replayer | None = None
        self.hub_functions: set[str] = set()  # whose Hub kernels give way too
        self.displaced_functions: dict[str, Callable[..., Any]] = {}  # those kernels

    def bind(self, module: nn.Module) -> None:
        self.module = weakref.ref(module, partial(_outlive, weakref.ref(self), type(module), vars(module)))

    def start(self, like: nn.Module) -> None:
        """Apart from `bind`, since a copy or an unpickled module gets its weights after its patch."""
        if self.role in (Role.NORM, Role.ACTIVATION) and WHOLE_FORWARD not in self.regions:
            wording = Wording(subject=f"the {self.role.value} {type(like).__name__}")
            self.regions[WHOLE_FORWARD] = Region(likeness(like), self.options, wording=wording)

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch | nn.Module:
        """Reached through a wrapper that holds our `forward`, or a class that copies its `__dict__` itself."""
        module = self.module()
        twin = copy.deepcopy(module, memo)
        if patch_of(module) is not self:
            return twin
        if (patch := memo.get(id(self)) or patch_of(twin)) is None:
            patch = memo[id(self)] = self.remake()
            patch.bind(twin)
            patch.start(module)
            patch.displaced = copy.deepcopy(self.displaced, memo)
            patch.displaced_functions = self.displaced_functions.copy()
        return patch

    def __reduce__(self) -> tuple[Any, ...]:
        """Stored as its module, so that a pickled `module.forward` is looked up there again."""
        return itemgetter(0), ((self.module(),),)

    def __copy__(self) -> Patch:
        """A patch with the same regions, for a replica of the module."""
        patch = object.__new__(Patch)
        vars(patch).update(vars(self), displaced={}, displaced_functions={}, replayer=None)
        return patch


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(STATE)


def belongs_to(patch: Patch | None, value: Any) -> bool:
    """Whether this value of a module's attribute is the patch or one of the methods bound to it."""
    return patch is not None and (value is patch or (type(value) is MethodType and value.__self__ is patch))


def has_patched_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is its patch's, with nothing wrapped around it."""
    return belongs_to(patch_of(module), vars(module).get("forward"))


def is_own_forward(module: nn.Module, forward: Any) -> bool:
    """Whether this `forward` from the instance, None if it has none, does what its class's does."""
    if type(forward) is not MethodType:
        return forward is None
    if type(forward.__self__) is Patch:
        return forward.__self__.module() is module
    return forward.__self__ is module and forward.__func__ is type(module).forward


def _outlive(patch_reference: weakref.ref[Patch], cls: type[nn.Module], state: dict[str, Any], _: Any) -> None:
    """Runs when a patched module is freed. If someone has kept its `forward`, an heir takes on its attributes."""
    for name in [name for name, value in state.items() if belongs_to(patch_reference(), value)]:
        del state[name]
    if (patch := patch_reference()) is not None:
        heir = object.__new__(cls)
        object.__setattr__(heir, "__dict__", state)
        patch.module, patch.active = lambda: heir, False
