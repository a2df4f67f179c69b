"""Knows which patches `torch.compile` has bypassed. A compiled graph never calls them, so no count shows it."""

from __future__ import annotations

from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

BYPASSED = "torch.compile has bypassed the patch: compiled calls run the model's own code, and are not counted"

_marks: WeakKeyDictionary[Any, Event] = WeakKeyDictionary()


def mark_of(patch: Any) -> Event:
    """It is set once Dynamo has traced through the patch, and can be read after the patch has gone."""
    return _marks.setdefault(patch, Event())


def note_bypass(patch: Any) -> None:
    """Call it while Dynamo traces. The note is made at compile time, and leaves nothing in the compiled code."""
    from torch._dynamo.comptime import comptime

    comptime(_note)


def _note(context: Any) -> None:
    patch = context.get_local("patch")._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value
    mark_of(patch).set()


def is_compiled(module: nn.Module) -> bool:
    """Dynamo reuses its code for a like model without tracing it, but some ways of compiling show on the module."""
    return any(
        hasattr(call, "_torchdynamo_orig_callable") and not getattr(call, "_torchdynamo_disable", False)
        for call in map(vars(module).get, ("_compiled_call_impl", "forward"))
    )
