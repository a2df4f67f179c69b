"""What `patch_model` did to a model, and what has run since."""

from __future__ import annotations

import html
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from ..backends import selection
from ..backends.errors import Declined
from . import hub
from .attach import SKIPPED
from .configurations import recognised
from .forwards import norm_of
from .model import require_module
from .norm import NormPatch
from .patch import Patch, patch_of
from .recognise import own_tensors


@dataclass(frozen=True)
class Report:
    patched: dict[str, str]  # by module name: the recipe, the back ends that ran, and each reason for falling back
    skipped: dict[str, str]  # by module name: why the norm was left alone
    fused: list[str]  # the modules whose residual add runs in a norm's kernel
    _norms: dict[str, tuple[str, Counter[str]]] = field(default_factory=dict, repr=False, compare=False)
    hub_kernels: dict[str, str] = field(default_factory=dict)  # by module or function name: those that still run

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        """Modules that differ only in their layer number share a row."""
        totals: defaultdict[tuple[str, str], list[Counter[str]]] = defaultdict(list)
        for name, (text, calls) in self._norms.items():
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
        return f"hf_fastnorm: {norms}, {len(self.fused)} modules with a fused add"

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
    """Which norms are patched, which back ends have run them, and why any ran their original code."""
    require_module(model)
    norms, skipped, fused = {}, {}, []
    for name, module in model.named_modules():
        if (patch := patch_of(module)) is None:
            if SKIPPED in vars(module):
                skipped[name] = vars(module)[SKIPPED]
        elif (norm := norm_of(module)) is None:
            if _fuses(module, patch):
                fused.append(name)
        elif hub.runs_hub_kernel(module):
            skipped[name] = 'it runs a Hub kernel: to take it over, patch with hub_kernels="replace"'
        else:
            replaces = hub.is_hub_kernel(module, patch.displaced.get("forward"))
            norms[name] = _describe(module, norm) + ", in place of a Hub kernel" * replaces, norm.calls.copy()
    patched = {name: _with_calls(*entry) for name, entry in norms.items()}
    return Report(patched, skipped, fused, norms, dict(hub.hub_kernels_in(model)))


def _fuses(block: nn.Module, patch: Patch) -> bool:
    norms = [block._modules.get(name) for name in patch.described["fused_norms"]]
    return not hub.runs_hub_kernel(block) and any(each is not None and not hub.runs_hub_kernel(each) for each in norms)


def _describe(module: nn.Module, patch: NormPatch) -> str:
    try:
        _, match = recognised(module)
    except Declined as reason:
        return f"changed since it was patched: {reason}"
    notes = [str(match.recipe) if match.parameters else f"{match.recipe} without a weight"]
    if patch.options.numerics != "exact":
        notes.append(patch.options.numerics)
    device = next((tensor.device for tensor in own_tensors(module).values() if not tensor.is_meta), None)
    if not patch.calls and device is not None and (missing := selection.missing_on(device)):
        notes.append(f"will run its original code: {missing}")
    return ", ".join(notes)


def _with_calls(text: str, calls: Counter[str]) -> str:
    return "; ".join(
        [text, *(f"{label} x{count}" for label, count in calls.items())] if calls else [text, "not called yet"]
    )


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"
