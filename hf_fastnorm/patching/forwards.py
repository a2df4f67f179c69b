"""The `forward`s of patched modules. Whatever they cannot serve goes to the class's `forward`, as it is by then."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

from .configurations import Configuration
from .norm import ADDED, ADDED_KEEPING_SUM, NOT_FUSED, PLAIN, NormPatch, Options
from .patch import STATE, WHOLE_FORWARD, Patch, patch_of
from .rewrite import Rewritten
from .shortcut import take_shortcut

MOST_FORWARDS = 1024  # that are kept for sharing

_CALL, _CALL_IMPL = nn.Module._wrapped_call_impl, nn.Module._call_impl


def norm_patch(cls: type[nn.Module], options: Options, configuration: Configuration | None = None) -> Patch:
    regions = {WHOLE_FORWARD: NormPatch(options, configuration)}
    return Patch(_norm_forward(cls.forward), regions, options._asdict(), partial(norm_patch, cls, options))


def block_patch(cls: type[nn.Module], norms: frozenset[str]) -> Patch:
    """For a module whose `forward` adds a residual just before one of these norms."""
    described = {"fused_norms": sorted(norms)}
    remake = partial(block_patch, cls, norms)
    return Patch(_block_forward(cls.forward), {}, described, remake, _rewritten(cls.forward, norms))


def has_add_to_fuse(cls: type[nn.Module], norms: frozenset[str]) -> bool:
    return _rewritten(cls.forward, norms).current() is not cls.forward


def norm_of(module: nn.Module) -> NormPatch | None:
    patch = patch_of(module)
    return None if patch is None else patch.regions.get(WHOLE_FORWARD)


# These take all that they need from the patch: in torch 2.11, Dynamo cannot read the closure of such a method.
@lru_cache(MOST_FORWARDS)
def _norm_forward(source: Callable[..., Any]) -> Callable[..., Any]:
    def forward(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
        if type(patch) is not Patch:
            return _called_on_module(patch, args, kwargs)
        module = patch.module()
        if not is_dynamo_compiling() and patch.active:
            norm = patch.regions[WHOLE_FORWARD]
            results = None if kwargs else take_shortcut(norm.shortcuts[PLAIN], module, args, norm.calls)
            # `is_compiling` also covers other tracers, but costs more. Their tensors never take a shortcut.
            if results or (not is_compiling() and (results := norm.call(module, args, kwargs))):
                return results[0]
        return type(module).forward(module, *args, **kwargs)

    return _standing_for(source, forward)


@lru_cache(MOST_FORWARDS)
def _block_forward(source: Callable[..., Any]) -> Callable[..., Any]:
    def forward(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
        if type(patch) is not Patch:
            return _called_on_module(patch, args, kwargs)
        module = patch.module()
        function = type(module).forward
        if not is_dynamo_compiling() and patch.active:
            check, fused = patch.rewritten.latest
            # The code may have been reloaded or replaced, or the module's class, as FSDP2 does.
            if check(function, (), {}) is None:
                patch.rewritten = _rewritten(function, patch.rewritten.norms)
                fused = patch.rewritten.current()
            function = fused
        elif is_exporting():
            _restore_path(module)
        return function(module, *args, **kwargs)

    return _standing_for(source, forward)


@lru_cache(MOST_FORWARDS)
def _rewritten(source: Callable[..., Any], norms: frozenset[str]) -> Rewritten:
    return Rewritten(source, norms, add_norm)


def _standing_for(source: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    forward.__code__ = forward.__code__.replace()  # `torch.compile` allows each code object only a few compilations
    update_wrapper(forward, source)
    forward.__name__ = "forward"  # a pickled method is looked up by its name
    return forward


def _called_on_module(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For those who take `module.forward.__func__` and bind it again, as accelerate's mixed precision does."""
    patch = patch_of(module)
    return patch.function(patch, *args, **kwargs) if patch else type(module).forward(module, *args, **kwargs)


def _restore_path(module: nn.Module) -> None:
    """Dynamo names a module after the way it last reached it. A strict export would record the one through us."""
    from torch._dynamo.comptime import comptime

    comptime(_name_by_first_path)


def _name_by_first_path(context: Any) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    variable.set_nn_module_stack_source(variable.source)


def add_norm(a: Any, b: Any, module: Any, keeps_sum: bool) -> Any:
    """`module(a + b)` and, if `keeps_sum`, `a + b`. Rewritten `forward`s call this."""
    state = module.__dict__ if isinstance(module, nn.Module) else {}
    if not is_dynamo_compiling() and (patch := state.get(STATE)) and patch.active and WHOLE_FORWARD in patch.regions:
        norm, cls, forward = patch.regions[WHOLE_FORWARD], type(module), state.get("forward")
        # Calling the module would do more than run our `forward`. Spelled out, since this is the hot path.
        if (
            type(forward) is not MethodType
            or forward.__self__ is not patch
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or _global_forward_hooks
            or _global_forward_pre_hooks
            or _global_backward_hooks
            or _global_backward_pre_hooks
            or "_compiled_call_impl" in state
            or cls.__call__ is not _CALL
            or cls._call_impl is not _CALL_IMPL
        ):
            norm.calls[NOT_FUSED + "the norm has hooks or is offloaded"] += 1
        else:
            form, inputs = ADDED_KEEPING_SUM if keeps_sum else ADDED, (a, b)
            results = take_shortcut(norm.shortcuts[form], module, inputs, norm.calls)
            if results or (not is_compiling() and (results := norm.run(module, form, inputs))):
                return results if keeps_sum else (results[0], None)
    total = a + b
    return module(total), total
