"""Pickles and copies of patched modules (docs/architecture.md, Formats).

Stored pickles call `rebuild` by this module's name and its own: neither may move.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from ..replay.stack import stack_for
from ..runtime.planner import Options
from .attach import put_on, stock_twin
from .forwards import new_patch
from .patch import STATE, Patch, Role, Settings
from .syntax.find import Targets

FORMAT = 2


def reduce_patched(patch: Patch, protocol: int) -> Any:
    """The unpatched module's state, and what it takes to patch it again."""
    twin = stock_twin(patch.module())
    cls = type(twin)
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return twin.__reduce_ex__(protocol)  # the class has a way of its own, which gives an unpatched module
    return rebuild, (FORMAT, cls, _described(patch.settings)), twin.__getstate__()


def rebuild(format: int, cls: type[nn.Module], described: dict[str, Any]) -> nn.Module:
    """An empty module, which is patched once pickle has filled it in. Its first call recognises it afresh."""
    if format > FORMAT:
        raise ValueError(f"this model was pickled by a newer hf_fastnorm (format {format}, not {FORMAT}): upgrade it")
    module = object.__new__(cls)
    if described:
        patch = new_patch(cls, _settings(_from_format_1(described) if format == 1 else described))
        patch.bind(module)
        vars(module).update({STATE: patch, "__setstate__": partial(_fill_in, module, patch)})
    return module


def _described(settings: Settings) -> dict[str, Any]:
    """In plain types, so that a pickle names nothing of ours but `rebuild`."""
    role, options, targets, takes_hub_functions, stack = settings
    named = {name: sorted(each) if isinstance(each, frozenset) else each for name, each in targets._asdict().items()}
    described = {"role": role.value, **options._asdict(), "targets": named, "takes_hub_functions": takes_hub_functions}
    return described if stack is None else {**described, "stack": stack.described}


def _settings(described: dict[str, Any]) -> Settings:
    named = described.get("targets", {})
    targets: dict[str, Any] = {
        name: frozenset(each) if isinstance(each, list) else each for name, each in named.items()
    }
    options = Options(**{name: described[name] for name in Options._fields if name in described})
    stack = stack_for(described["stack"]) if "stack" in described else None
    takes_hub_functions = described.get("takes_hub_functions", False)
    return Settings(Role(described["role"]), options, Targets(**targets), takes_hub_functions, stack)


def _from_format_1(described: dict[str, Any]) -> dict[str, Any]:
    """It knew norms, and blocks with adds before norms. Such an add goes by its norm's options."""
    if "fused_norms" in described:
        return {"role": "block", "targets": {"norms": described["fused_norms"], "adds_before": True}}
    return {"role": "norm", **described}


def _fill_in(module: nn.Module, patch: Patch, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    put_on(module, patch)
