"""The subclasses that patched modules take on. They keep the original's name, which Transformers goes by."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules import module as torch_module

from .norm import ADDED, ADDED_KEEPING_SUM, NOT_FUSED, PLAIN, NormPatch
from .rewrite import rewritten
from .shortcut import take_shortcut
from .standin import Unregistered

STATE = "_fastnorm"  # in a patched module's __dict__; without it the subclass behaves as the original
_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)
_directly_callable: set[type] = set()


@cache
def norm_class(original: type[nn.Module]) -> type[nn.Module]:
    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (patch := self.__dict__.get(STATE)) is not None:
            results = None if kwargs else take_shortcut(patch.shortcuts[PLAIN], self, args, patch.calls)
            if results or (results := patch.call(self, args, kwargs)):
                return results[0]
        return original.forward(self, *args, **kwargs)

    patched = _subclass((Unregistered, original), forward, "hf_fastnorm")
    if original.__call__ is nn.Module.__call__ and original._call_impl is nn.Module._call_impl:
        _directly_callable.add(patched)
    return patched


def block_class(original: type[nn.Module], norms: frozenset[str]) -> type[nn.Module] | None:
    """For a module whose `forward` adds a residual just before one of these norms. None if it does not."""
    return _block_class(original, original.forward, norms)  # type: ignore[arg-type]


@cache
def _block_class(
    original: type[nn.Module], source: Callable[..., Any], norms: frozenset[str]
) -> type[nn.Module] | None:
    fused = rewritten(source, norms, add_norm)
    if fused is None:
        return None

    @wraps(source)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Someone may replace the class's `forward` after we have copied it.
        if not is_compiling() and original.forward is source and STATE in self.__dict__:
            return fused(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    try:
        return _subclass((original,), forward, "hf_fastnorm: fused add")
    except TypeError:  # the class does not let itself be derived from, or only with arguments
        return None


def add_norm(a: Any, b: Any, norm: Any, keeps_sum: bool) -> Any:
    """`norm(a + b)` and, if `keeps_sum`, `a + b`. Rewritten `forward`s call this."""
    if not is_compiling() and type(norm) in _directly_callable:
        state = norm.__dict__
        patch: NormPatch | None = state.get(STATE)
        if patch is None:
            pass
        elif (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "forward" in state
            or norm._compiled_call_impl
            or any(_GLOBAL_HOOKS)
        ):
            patch.calls[NOT_FUSED + "the norm has hooks or is offloaded"] += 1
        else:
            form, inputs = ADDED_KEEPING_SUM if keeps_sum else ADDED, (a, b)
            results = take_shortcut(patch.shortcuts[form], norm, inputs, patch.calls) or patch.run(norm, form, inputs)
            if results:
                return results if keeps_sum else (results[0], None)
    total = a + b
    return norm(total), total


def original_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that `cls` was made from, if it is one of ours."""
    return vars(cls).get("_fastnorm_original", cls)


def _subclass(bases: tuple[type, ...], forward: Callable[..., Any], mark: str) -> type[nn.Module]:
    original: Any = bases[-1]

    def for_torchscript(self: nn.Module) -> nn.Module:
        stock: nn.Module = object.__new__(original)
        vars(stock).update({name: value for name, value in vars(self).items() if name != STATE})
        return stock

    def extra_repr(self: nn.Module) -> str:
        return ", ".join(filter(None, [original.extra_repr(self), mark if STATE in vars(self) else ""]))

    def reduce(self: nn.Module, protocol: int) -> Any:
        from .pickling import reduce_patched

        return reduce_patched(self)

    # `forward` must be there when the class is created: Transformers wraps it for gradient checkpointing then.
    namespace = {
        "forward": forward,
        "extra_repr": extra_repr,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": for_torchscript,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_fastnorm_original": original,
    }
    return types.new_class(original.__name__, bases, exec_body=lambda body: body.update(namespace))
