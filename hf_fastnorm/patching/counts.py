"""Reads the regions' counts: how many calls were served in each way. Nothing here keeps a module alive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import nn

from ..backends import selection
from ..runtime.plans import FALLBACK
from ..runtime.region import Region
from . import hub
from .forwards import sites_of
from .patch import LINEAR, WHOLE_FORWARD, Patch, Role, patch_of
from .sites import LiftedSite, Site

Regions = Mapping[Hashable, Region]  # a patch's. It gains each of a block's regions at that one's first call.


class CountedRegion(NamedTuple):
    """A region whose calls count for a module."""

    regions: Regions
    key: Hashable
    is_own: bool = True  # if not, it does the module's work inside its own, and a fallback calls the module

    def calls(self) -> Counter[str]:
        calls = self.regions[self.key].calls.copy() if self.key in self.regions else Counter[str]()
        return Counter({label: n for label, n in calls.items() if self.is_own or not label.startswith(FALLBACK)})


class Totals(NamedTuple):
    by_backend: Counter[str]  # forward and backward
    fallbacks: Counter[str]  # by reason


def patches_in(model: nn.Module) -> dict[nn.Module, tuple[str, Patch]]:
    return {module: (name, patch) for name, module in model.named_modules() if (patch := patch_of(module))}


def sources_in(model: nn.Module) -> dict[tuple[str, str], list[CountedRegion]]:
    """By module name and kind of region, in the model's order."""
    patches = patches_in(model)
    running = {module: patch for module, (_, patch) in patches.items() if not hub.runs_hub_kernel(module)}
    found: dict[nn.Module | None, dict[str, list[CountedRegion]]] = {module: {} for module in patches}
    for module, patch in running.items():
        if WHOLE_FORWARD in patch.regions:
            found[module][patch.role.value] = [CountedRegion(patch.regions, WHOLE_FORWARD)]

    for module, patch in running.items():
        if patch.role is not Role.BLOCK:
            continue
        if LINEAR in patch.regions:
            found[module][LINEAR] = [CountedRegion(patch.regions, LINEAR)]
        # Those of code that has since been reloaded keep their counts.
        for site in dict.fromkeys([*sites_of(type(module), patch.settings.targets).values(), *patch.regions]):
            if isinstance(site, Site) and site.kind != "norm":
                found[module].setdefault(site.kind, []).append(CountedRegion(patch.regions, site))
            for child in map(module._modules.get, site.calls if isinstance(site, LiftedSite) else ()):
                for kind in found.get(child, {}).keys() & {"norm", "activation"}:
                    found[child][kind].append(CountedRegion(patch.regions, site, is_own=False))
    return {(name, kind): each for module, (name, _) in patches.items() for kind, each in found[module].items()}


def totals(all_regions: Iterable[Regions]) -> Totals:
    """Each call counts once, however many modules' work it did."""
    counters = {id(region.calls): region.calls for regions in all_regions for region in list(regions.values())}
    found = Totals(Counter(), Counter())
    for calls in counters.values():
        for label, count in list(calls.items()):
            if label.startswith(FALLBACK):
                found.fallbacks[label.removeprefix(FALLBACK)] += count
            elif (backend := label.partition(" ")[0]) in selection.BACKENDS:
                found.by_backend[backend] += count
    return found
