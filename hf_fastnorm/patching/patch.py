"""What a patched module carries (docs/architecture.md, Attaching)."""

from __future__ import annotations

import copy
import enum
import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from ..modes import never_compiled
from ..runtime.planner import Options
from ..runtime.plans import Wording
from ..runtime.region import Region
from .namespace import OWN_REFERENCES, STATE, Namespace, set_namespace
from .survey import likeness
from .syntax.find import Targets

WHOLE_FORWARD = "forward"  # the name of a region that is all of a module's code
LINEAR = "linear"  # and of one that only counts the matrix products in a module's traces


class Role(enum.Enum):
    NORM = "norm"  # its whole `forward` is a region
    ACTIVATION = "activation"  # likewise: one that is written as several operations
    BLOCK = "block"  # it has regions inside its `forward`, or is replayed
    OWN_CODE = "own code"  # an activation in a block's region, patched only to keep a Hub kernel off it


class Settings(NamedTuple):
    """All that it takes to patch a module again, and so what a pickle stores."""

    role: Role
    options: Options = Options()
    targets: Targets = Targets()  # of a block
    takes_hub_functions: bool = False  # the rotary functions that a block calls run their own code
    replay: bool | str = False  # as given to `patch_model`, for a block that is replayed
    linear: bool = False  # on a CPU, its traces run matrix products on our kernel


class Patch:
    """The state of one module's regions: the pieces of its code that run on kernels.

    The methods that we put on a module are bound to its patch, which holds the module weakly. Bound to the module,
    they would make a reference cycle, and `del model` would not free the weights.
    """

    module: Callable[[], Any]  # set by `bind`
    run: Callable[..., Any]  # `forwards.run`, which `WeakForward` cannot import without a circle

    def __init__(self, settings: Settings) -> None:
        self.settings, self.role, self.options = settings, settings.role, settings.options
        self.regions: dict[Hashable, Region] = {}
        self.active = True  # if not, the module runs as it would without a patch
        self.bypassed = SimpleNamespace(is_set=False)  # by `torch.compile`. A report keeps it, but not the patch.
        self.class_forward: Callable[[], Any] = lambda: None  # weakly, the one that the last call met
        self.rewritten: Any = None  # a block's `forward`, with calls of its sites
        self.survey: Any = None  # a norm's latest, kept for the next report
        self._references = OWN_REFERENCES  # to the module's `__dict__`: the most that were found to be harmless
        self.fuses_add = self.fuses_loss = False
        self.replayer: Any = None  # `replayer(module, run, args, kwargs)` serves calls without gradients
        self.displaced: dict[str, Any] = {}  # the module's attributes for a Hub kernel that gave way to the patch
        self.hub_functions: set[str] = set()  # whose Hub kernels give way too
        self.displaced_functions: dict[str, Callable[..., Any]] = {}  # those kernels

    def bind(self, module: nn.Module, state: Namespace) -> None:
        self.module = weakref.ref(module, partial(_outlive, weakref.ref(self), type(module), state))
        if self.role in (Role.NORM, Role.ACTIVATION) and WHOLE_FORWARD not in self.regions:
            wording = Wording(subject=f"the {self.role.value} {type(module).__name__}")
            self.regions[WHOLE_FORWARD] = Region(likeness(module), self.options, wording=wording)

    @never_compiled
    def owner(self) -> nn.Module:
        """The module, for a method of ours that cannot tell on which module it was looked up."""
        module: nn.Module = self.module()
        if (references := sys.getrefcount(module.__dict__)) > self._references:
            for other in gc.get_referrers(vars(module)):
                if issubclass(type(other), nn.Module) and type(other) is not type(module):
                    raise RuntimeError(
                        f"hf_fastnorm: a {type(other).__name__} has taken over the `__dict__` of a patched "
                        f"{type(module).__name__}, so this could mean either. Call `unpatch_model` before that, or "
                        "give it a copy: `vars(new).update(vars(old))`"
                    )
            self._references = references  # searching all objects takes a tenth of a second
        return module

    def retire(self, module: nn.Module) -> None:
        """Makes any method of ours that someone has kept act as the module's own, which keeps the module alive."""
        self.module, self.active = lambda: module, False
        self.replayer = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        """Reached through a method of ours that someone has kept."""
        twin = copy.deepcopy(self.module(), memo)
        if (patch := patch_of(twin)) is None:
            patch = Patch(self.settings)
            patch.retire(twin)
        return patch

    def __reduce__(self) -> tuple[Any, ...]:
        """Stored as its module, so that a pickled method is looked up there again."""
        return itemgetter(0), ((self.module(),),)

    def __copy__(self) -> Patch:
        """A patch with the same regions, for a replica of the module."""
        patch = object.__new__(Patch)
        vars(patch).update(vars(self), displaced={}, displaced_functions={}, replayer=None)
        return patch


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(STATE)


def _outlive(patch_reference: weakref.ref[Patch], cls: type[nn.Module], state: Namespace, _: Any) -> None:
    """Runs when a patched module is freed. If someone has kept a method of ours, a new module takes its place."""
    state.remove_patch()
    if (patch := patch_reference()) is not None:
        successor = object.__new__(cls)
        set_namespace(successor, state)
        patch.retire(successor)
