"""The `forward`s of patched modules. Whatever they cannot serve goes to the class's `forward`, as it is by then."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from ..runtime.shortcut import take_shortcut
from .bypass import note_bypass
from .patch import WHOLE_FORWARD, Patch, Role, Settings, patch_of
from .replay_host import new_replayer
from .sites import RotarySite, add_norm, sites_for
from .syntax.find import Targets
from .syntax.rewrite import Rewritten

MOST_FORWARDS = 1024  # that are kept for sharing


def new_patch(cls: type[nn.Module], settings: Settings) -> Patch:
    forward = _block_forward(cls.forward) if settings.role is Role.BLOCK else _whole_forward(cls.forward)
    patch = Patch(forward, settings, partial(new_patch, cls, settings))
    if settings.role is not Role.BLOCK:
        return patch
    patch.replayer = None if settings.stack is None else new_replayer(settings.stack)
    patch.rewritten, sites = _rewritten(cls.forward, settings.targets), sites_of(cls, settings.targets).values()
    patch.fuses_add = any(site is add_norm or site.kind == "norm" for site in sites)
    if settings.takes_hub_functions:
        patch.hub_functions = {site.function_name for site in sites if isinstance(site, RotarySite)}
    return patch


def sites_of(cls: type[nn.Module], targets: Targets) -> dict[str, Any]:
    """What the class's rewritten `forward` calls. Nothing, if it has no regions or cannot be rewritten."""
    rewritten = _rewritten(cls.forward, targets)
    rewritten.current()
    return rewritten.bound


# These take all that they need from the patch: in torch 2.11, Dynamo cannot read the closure of such a method.
@lru_cache(MOST_FORWARDS)
def _whole_forward(source: Callable[..., Any]) -> Callable[..., Any]:
    def forward(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
        if type(patch) is not Patch:
            return _called_on_module(patch, args, kwargs)
        module = patch.module()
        function = type(module).forward
        if not is_dynamo_compiling() and patch.active and (region := patch.regions.get(WHOLE_FORWARD)):
            given = (module,) + args  # noqa: RUF005  (faster than unpacking)
            results = take_shortcut(region.shortcut, region.calls, function, given, kwargs)
            if results is NotImplemented:
                results = region.call_the_long_way(function, given, kwargs)
            if results is not None:
                return results
        elif is_dynamo_compiling():
            note_bypass(patch)
        return function(module, *args, **kwargs)

    return _standing_for(source, forward)


@lru_cache(MOST_FORWARDS)
def _block_forward(source: Callable[..., Any]) -> Callable[..., Any]:
    def forward(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
        if type(patch) is not Patch:
            return _called_on_module(patch, args, kwargs)
        module = patch.module()
        function = type(module).forward
        if not is_dynamo_compiling() and patch.active:
            if patch.replayer is not None and not is_grad_enabled():
                result = patch.replayer.call((module, *args), kwargs)
                if result is not NotImplemented:
                    return result
            check, current = patch.rewritten.latest
            # The code may have been reloaded or replaced, or the module's class, as FSDP2 does.
            if check(function, (), {}) is None:
                patch.rewritten = _rewritten(function, patch.settings.targets)
                current = patch.rewritten.current()
            function = current
        elif is_exporting():
            _restore_path(module)
        elif is_dynamo_compiling():
            note_bypass(patch)
        return function(module, *args, **kwargs)

    return _standing_for(source, forward)


@lru_cache(MOST_FORWARDS)
def _rewritten(source: Callable[..., Any], targets: Targets) -> Rewritten:
    return Rewritten(source, targets, sites_for)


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
