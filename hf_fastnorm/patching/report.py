"""What `patch_model` did to a model, and what has run since."""

from __future__ import annotations

import html
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..backends import selection
from ..runtime.plans import FALLBACK
from . import hub
from .attach import SKIPPED
from .candidates import own_tensors
from .forwards import sites_of
from .model import require_module
from .names import name_of_norm
from .patch import WHOLE_FORWARD, Patch, Role, patch_of
from .sites import LiftedSite, Site
from .survey import survey_forward


class Entry(NamedTuple):
    """One norm, or all of one module's regions of another kind."""

    module: str
    kind: str  # as in `fuse=`
    text: str
    calls: Counter[str]  # by how they were served


@dataclass(frozen=True)
class Report:
    patched: dict[str, str]  # by module name: the recipe, the back ends that ran, and each reason for falling back
    skipped: dict[str, str]  # by module name: why the norm was left alone
    fused: list[str]  # the modules whose residual add runs in a norm's kernel
    _entries: list[Entry] = field(default_factory=list, repr=False, compare=False)
    hub_kernels: dict[str, str] = field(default_factory=dict)  # by module or function name: those that still run
    regions: dict[str, str] = field(default_factory=dict)  # by module name: its rotary embeddings and activations

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        """Modules that differ only in their layer number share a row."""
        totals: defaultdict[tuple[str, str], list[Counter[str]]] = defaultdict(list)
        for name, _, text, calls in self._entries:
            totals[_pattern(name), text].append(calls)
        for (pattern, text), counters in totals.items():
            yield pattern, str(len(counters)), _with_calls(text, sum(counters, Counter()))
        others = [(name, "residual add fused") for name in self.fused]
        others += [(name, f"skipped: {reason}") for name, reason in self.skipped.items()]
        others += [(name, f"Hub kernel {kernel}: its bits are its own") for name, kernel in self.hub_kernels.items()]
        for (pattern, text), count in Counter((_pattern(name), text) for name, text in others).items():
            yield pattern, str(count), text

    def _headline(self) -> str:
        norms = f"{len(self.patched)} norms patched, {len(self.skipped)} skipped"
        kinds = Counter(entry.kind for entry in self._entries)
        others = f"{kinds['rotary']} with a rotary embedding, {kinds['activation']} with an activation"
        return f"hf_fastnorm: {norms}, {len(self.fused)} modules with a fused add, {others}"

    def __repr__(self) -> str:
        rows = list(self._rows())
        width = max((len(name) for name, _, _ in rows), default=0)
        lines = [
            textwrap.fill(
                text,
                max(120, width + 60),
                initial_indent=f"  {name:<{width}} {count:>4}  ",
                subsequent_indent=" " * (width + 9),
            )
            for name, count, text in rows
        ]
        return "\n".join([self._headline(), *lines])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, str, str], tag: str) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
                + "</tr>"
            )

        rows = [row(("Module", "Count", "Status"), "th"), *(row(cells, "td") for cells in self._rows())]
        return f"<table><caption>{self._headline()}</caption>{''.join(rows)}</table>"


def report(model: nn.Module) -> Report:
    """Which regions are patched, which back ends have run them, and why any ran their original code."""
    require_module(model)
    skipped, fused = {}, []
    for name, module in model.named_modules():
        if (patch := patch_of(module)) is None:
            if SKIPPED in vars(module):
                skipped[name] = vars(module)[SKIPPED]
        elif patch.role is Role.NORM and hub.runs_hub_kernel(module):
            skipped[name] = 'it runs a Hub kernel: to take it over, patch with hub_kernels="replace"'
        elif patch.fuses_add and _runs_our_norms(module, patch):
            fused.append(name)

    found = [entry._replace(text=_describe(model, entry)) for entry in entries(model)]
    patched, regions = {}, defaultdict(list)
    for name, kind, text, calls in found:
        if kind == "norm":
            patched[name] = _with_calls(text, calls)
        else:
            regions[name].append(_with_calls(text, calls))
    others = {name: ". ".join(texts) for name, texts in regions.items()}
    return Report(patched, skipped, fused, found, dict(hub.hub_kernels_in(model)), others)


def entries(model: nn.Module) -> list[Entry]:
    """A region that does the work of a norm or an activation inside its module counts for that one too."""
    found: dict[tuple[nn.Module, str], Entry] = {}
    patches = {module: (name, patch) for name, module in model.named_modules() if (patch := patch_of(module))}
    for module, (name, patch) in patches.items():
        if WHOLE_FORWARD in patch.regions and not hub.runs_hub_kernel(module):
            kind = patch.role.value
            found[module, kind] = Entry(name, kind, kind, patch.regions[WHOLE_FORWARD].calls.copy())

    for module, (name, patch) in patches.items():
        if patch.role is not Role.BLOCK or hub.runs_hub_kernel(module):
            continue
        # Those of code that has since been reloaded keep their counts.
        for site in dict.fromkeys([*sites_of(type(module), patch.settings.targets).values(), *patch.regions]):
            if not isinstance(site, Site):
                continue
            calls = patch.regions[site].calls if site in patch.regions else Counter()
            if site.kind != "norm":
                found.setdefault(
                    (module, site.kind), Entry(name, site.kind, _TITLES[site.kind], Counter())
                ).calls.update(calls)
            for child in map(module._modules.get, site.calls if isinstance(site, LiftedSite) else ()):
                for kind in ("norm", "activation"):
                    if entry := found.get((child, kind)):
                        entry.calls.update({each: n for each, n in calls.items() if not each.startswith(FALLBACK)})
    order = {name: place for place, (name, _) in enumerate(patches.values())}
    return sorted(found.values(), key=lambda entry: order[entry.module])


_TITLES = {"rotary": "rotary embedding", "activation": "gated activation", "loss": "cross-entropy"}


def _runs_our_norms(block: nn.Module, patch: Patch) -> bool:
    norms = [block._modules.get(name) for name in patch.settings.targets.norms]
    return not hub.runs_hub_kernel(block) and any(each is not None and not hub.runs_hub_kernel(each) for each in norms)


def _describe(model: nn.Module, entry: Entry) -> str:
    module = model.get_submodule(entry.module)
    patch, notes = patch_of(module), [entry.text]
    assert patch is not None
    if entry.kind == "norm":
        survey = survey_forward(module)
        if not survey.is_norm:
            return f"changed since it was patched: {survey.objection or 'it no longer normalises'}"
        notes = [name_of_norm(module, survey), *[patch.options.numerics] * (patch.options.numerics != "exact")]
    device = next((tensor.device for tensor in own_tensors(module).values() if not tensor.is_meta), None)
    if not entry.calls and device is not None and (missing := selection.missing_on(device)):
        notes.append(f"will run its original code: {missing}")
    parts = [module, *filter(_keeps_own_code, module.children() if entry.kind == "activation" else ())]
    if any(map(_displaces_hub_kernel, parts)) or (entry.kind == "rotary" and patch.displaced_functions):
        notes.append("in place of a Hub kernel")
    return ", ".join(notes)


def _keeps_own_code(module: nn.Module) -> bool:
    return (patch := patch_of(module)) is not None and patch.role is Role.OWN_CODE


def _displaces_hub_kernel(module: nn.Module) -> bool:
    return (patch := patch_of(module)) is not None and hub.is_hub_kernel(module, patch.displaced.get("forward"))


def _with_calls(text: str, calls: Counter[str]) -> str:
    return "; ".join(
        [text, *(f"{label} x{count}" for label, count in calls.items())] if calls else [text, "not called yet"]
    )


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"
