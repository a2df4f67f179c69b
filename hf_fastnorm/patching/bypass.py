"""Knows which patches `torch.compile` has bypassed. A compiled graph never calls them, so no count shows it."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.compiler import is_exporting

BYPASSED = "torch.compile has bypassed the patch: compiled calls run the model's own code, and are not counted"


def note_bypass(patch: Any, module: nn.Module) -> None:
    """Call it while Dynamo traces. The note is made at compile time, and leaves nothing in the compiled code."""
    from torch._dynamo.comptime import comptime

    comptime(_note)


def _note(context: Any) -> None:
    _local(context, "patch").value.bypassed.is_set = True
    # Dynamo names a module after the way it last reached it. A strict export would record the one through us.
    if is_exporting():
        variable = _local(context, "module")
        variable.set_nn_module_stack_source(variable.source)


def _local(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def is_compiled(module: nn.Module) -> bool:
    """Dynamo reuses its code for a like model without tracing it, but some ways of compiling show on the module."""
    return any(
        hasattr(call, "_torchdynamo_orig_callable") and not getattr(call, "_torchdynamo_disable", False)
        for call in map(vars(module).get, ("_compiled_call_impl", "forward"))
    )
