"""What `patch_model` did to a model, and what has run since."""

from __future__ import annotations

import html
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..backends import selection
from ..runtime.plans import FALLBACK
from . import bypass, counts, hub
from .attach import SKIPPED, has_foreign_forward
from .candidates import own_tensors
from .exclusion import without_layer_numbers
from .forwards import IN_TRAINING
from .mistakes import require_module
from .model import is_disabled
from .names import name_of_norm
from .patch import Patch, Role, patch_of
from .replay_report import Layer, Replays, replayed_calls
from .summary import Summary
from .survey import survey_forward

_TITLES = {
    "rotary": "rotary embedding",
    "activation": "gated activation",
    "loss": "cross-entropy",
    "linear": "matrix products",
}
_IDLE = "not called yet"
_IDLE_LOSS = "Loss: ours was never called, since the trainer computes its own instead of the model's"
_WIDTH = 120


class ReportEntry(NamedTuple):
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
    _entries: list[ReportEntry] = field(default_factory=list, repr=False, compare=False)
    hub_kernels: dict[str, str] = field(default_factory=dict)  # by module or function name: those that still run
    regions: dict[str, str] = field(default_factory=dict)  # by module name: its regions other than norms
    _totals: counts.Totals = field(default=counts.Totals(Counter(), Counter()), repr=False, compare=False)
    _bypassed: bool = False
    _layers: list[Layer] = field(default_factory=list, repr=False, compare=False)
    _held_bytes: int = field(default=0, repr=False, compare=False)

    @property
    def replay(self) -> dict[str, str]:
        """By layer name: how often it was replayed, and why not."""
        return {layer.name: _with_calls(layer.text, layer.calls, layer.while_idle) for layer in self._layers}

    def to_dict(self) -> dict[str, Any]:
        """All of it, in JSON's types. docs/api.md lists the keys."""
        return {
            "kernel_calls": self._totals.by_backend.total(),
            "backends": dict(self._totals.by_backend),
            "fallbacks": dict(self._totals.fallbacks),
            "bypassed_by_compile": self._bypassed,
            "regions": [
                {"module": name, "kind": kind, "description": text, "calls": dict(calls)}
                for name, kind, text, calls in self._entries
            ],
            "fused": list(self.fused),
            "skipped": dict(self.skipped),
            "hub_kernels": dict(self.hub_kernels),
            "replay": {
                "replayed_calls": replayed_calls(self._layers),
                "held_bytes": self._held_bytes,
                "layers": [{**layer._asdict(), "calls": dict(layer.calls)} for layer in self._layers],
            },
        }

    @property
    def _is_training(self) -> bool:
        """Either sign can be missing: people train in eval mode too, and some backward passes are all torch's."""
        labels = [label for each in self._entries for label in each.calls]
        labels += [label for each in self._layers for label in each.calls]
        return any("backward" in label or label.endswith(IN_TRAINING) for label in labels)

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        """Modules that differ only in their layer number share a row."""
        totals: defaultdict[tuple[str, str, str], list[Counter[str]]] = defaultdict(list)
        for name, _, text, calls in self._entries:
            totals[_pattern(name), text, _IDLE].append(calls)
        for layer in self._layers:
            totals[_pattern(layer.name), layer.text, layer.while_idle].append(layer.calls)
        for (pattern, text, while_idle), counters in totals.items():
            served = "; ".join(_in_words(*each) for each in sum(counters, Counter()).most_common())
            yield pattern, str(len(counters)), ": ".join(filter(None, [text, served or while_idle]))
        others = [(name, f"skipped: {reason}") for name, reason in self.skipped.items()]
        others += [(name, f"Hub kernel {kernel}: its bits are its own") for name, kernel in self.hub_kernels.items()]
        for (pattern, text), count in Counter((_pattern(name), text) for name, text in others).items():
            yield pattern, str(count), text

    def _summary(self) -> list[str]:
        if not (self._entries or self._layers or self.skipped):
            if is_disabled():
                return ["hf_fastnorm: nothing in this model is patched, since HF_FASTNORM_DISABLE is set"]
            return ["hf_fastnorm: nothing in this model is patched. If you have not yet, call patch_model(model)."]
        lines = [*Summary(self._totals, self._layers, self._held_bytes, self._is_training, self._bypassed).lines()]
        losses = [entry.calls for entry in self._entries if entry.kind == "loss"]
        if losses and not any(losses) and self._is_training:
            lines.append(_IDLE_LOSS)
        norms = f"{_amount(len(self.patched), 'norm')} patched, {len(self.skipped)} skipped"
        kinds = Counter(entry.kind for entry in self._entries)
        others = f"{kinds['rotary']} with a rotary embedding, {kinds['activation']} with an activation"
        return [*lines, "", f"{norms}, {_amount(len(self.fused), 'module')} with a fused add, {others}:"]

    def __repr__(self) -> str:
        rows = list(self._rows())
        width = max((len(name) for name, _, _ in rows), default=0)
        lines = [
            textwrap.fill(
                text,
                max(_WIDTH, width + 60),
                initial_indent=f"  {name:<{width}} {count:>4}  ",
                subsequent_indent=" " * (width + 9),
            )
            for name, count, text in rows
        ]
        return "\n".join([*self._summary(), *lines])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, str, str], tag: str) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
                + "</tr>"
            )

        rows = [row(("Module", "Count", "Status"), "th"), *(row(cells, "td") for cells in self._rows())]
        headline, *lines = map(html.escape, self._summary())
        return f"<p>{'<br>'.join([f'<b>{headline}</b>', *lines])}</p><table>{''.join(rows)}</table>"


def report(model: nn.Module) -> Report:
    """Which regions are patched, which back ends have run them, and why any ran their original code."""
    require_module(model)
    return Draft(model).finish()


class Draft:
    """A report but for its counts. It holds no module, so it can be finished after the model has been freed."""

    def __init__(self, model: nn.Module) -> None:
        self._skipped: dict[str, str] = {}
        self._fused: list[str] = []
        for name, module in model.named_modules():
            if (patch := patch_of(module)) is None:
                if SKIPPED in vars(module):
                    self._skipped[name] = vars(module)[SKIPPED]
            elif patch.role is Role.NORM and hub.runs_hub_kernel(module):
                self._skipped[name] = 'it runs a Hub kernel: to take it over, patch with hub_kernels="replace"'
            elif patch.fuses_add and _runs_our_norms(module, patch):
                self._fused.append(name)
        self._hub_kernels = dict(hub.hub_kernels_in(model))
        self._replays = Replays(model)
        self._replays.settle()
        self._sources = counts.sources_in(model)
        self._texts = [_describe(model.get_submodule(entry.module), entry) for entry in _counted(self._sources)]
        patches = [patch for _, patch in counts.patches_in(model).values()]
        self._regions = [patch.regions for patch in patches]
        self._marks = [patch.bypassed for patch in patches]
        self._is_compiled = any(bypass.is_compiled(module) and counts.patches_in(module) for module in model.modules())

    def finish(self) -> Report:
        self._replays.settle()
        found = [entry._replace(text=text) for entry, text in zip(_counted(self._sources), self._texts, strict=True)]
        patched, regions = {}, defaultdict(list)
        for name, kind, text, calls in found:
            if kind == "norm":
                patched[name] = _with_calls(text, calls)
            else:
                regions[name].append(_with_calls(text, calls))
        others = {name: ". ".join(texts) for name, texts in regions.items()}
        bypassed = self._is_compiled or any(mark.is_set for mark in self._marks)
        totals, replay = counts.totals(self._regions), (self._replays.layers(), self._replays.held_bytes())
        return Report(patched, self._skipped, self._fused, found, self._hub_kernels, others, totals, bypassed, *replay)


def entries(model: nn.Module) -> list[ReportEntry]:
    """The counts alone, which takes no tracing."""
    Replays(model).settle()
    return _counted(counts.sources_in(model))


def _counted(sources: dict[tuple[str, str], list[counts.CountedRegion]]) -> list[ReportEntry]:
    return [
        ReportEntry(name, kind, kind, sum((source.calls() for source in each), Counter()))
        for (name, kind), each in sources.items()
    ]


def _runs_our_norms(block: nn.Module, patch: Patch) -> bool:
    norms = [block._modules.get(name) for name in patch.settings.targets.norms]
    return not hub.runs_hub_kernel(block) and any(each is not None and not hub.runs_hub_kernel(each) for each in norms)


def _describe(module: nn.Module, entry: ReportEntry) -> str:
    patch = patch_of(module)
    assert patch is not None
    notes = [entry.kind if patch.role is Role.ACTIVATION else _TITLES.get(entry.kind, entry.kind)]
    if entry.kind == "norm":
        survey = patch.survey = survey_forward(module)
        if not survey.is_norm:
            return f"changed since it was patched: {survey.objection or 'it no longer normalises'}"
        notes = [name_of_norm(module, survey), *[patch.options.numerics] * (patch.options.numerics != "exact")]
    device = next((tensor.device for tensor in own_tensors(module).values() if not tensor.is_meta), None)
    if not entry.calls and device is not None and (missing := selection.missing_on(device)):
        notes.append(f"will run its original code: {missing}")
    if not entry.calls and has_foreign_forward(module):
        notes.append("something else has replaced or wrapped its `forward`")
    parts = [module, *filter(_keeps_own_code, module.children() if entry.kind == "activation" else ())]
    if any(map(_displaces_hub_kernel, parts)) or (entry.kind == "rotary" and patch.displaced_functions):
        notes.append("in place of a Hub kernel")
    return ", ".join(notes)


def _keeps_own_code(module: nn.Module) -> bool:
    return (patch := patch_of(module)) is not None and patch.role is Role.OWN_CODE


def _displaces_hub_kernel(module: nn.Module) -> bool:
    return (patch := patch_of(module)) is not None and hub.is_hub_kernel(module, patch.displaced.get("forward"))


def _with_calls(text: str, calls: Counter[str], while_idle: str = _IDLE) -> str:
    counted = [f"{label} x{count}" for label, count in calls.items()]
    return "; ".join(filter(None, [text, *(counted or [while_idle])]))


def _in_words(label: str, count: int) -> str:
    """A counter's label, as in "cpu with add" or "original code: float64", as a phrase."""
    way, _, reason = label.partition(": ")
    backend, _, details = way.partition(" ")
    if backend in selection.BACKENDS:
        way = f"on {backend} kernels {details}".rstrip()
    elif label.startswith(FALLBACK):
        way = "on the original code"
    elif "replayed" not in way:
        way = f"with {way}"
    return f"{_amount(count, 'call')} {way}{f', since {reason}' if reason else ''}"


def _amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _pattern(name: str) -> str:
    return without_layer_numbers(name) or "(the model)"
