"""One chart from the benchmark's JSON: each contender's speed, whether it gives stock's bits, and its first call."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from .results import Results, describe_machine, speed_over
from .timing import LIMITS, OURS, STOCK

Case = dict[str, Any]

COLOURS = {
    OURS: "#0b6e4f",
    f"{OURS}, replay=False": "#8fc7b0",
    "Liger": "#e08e0b",
    "F.rms_norm": "#7a8fb8",
    "torch.compile": "#b86a8f",
    "torch.compile, whole model": "#dbb4c7",
}
# By a word in the case's name. Any other case of the part "models" is an encoder's.
WORKLOADS = {"Decoding": "token", "Prefill": "prefill", "Training": " step"}
MAX_CASES = 3  # of one workload

BAR_INCHES, GAP = 0.17, 0.6  # the gap between two cases is in bars
BITS_COLUMN, FIRST_CALL_COLUMN = 1.07, 1.2  # in widths of the axes


def plot(results: Results, path: Path) -> None:
    """Of whole models if they were measured, else of every case."""
    from matplotlib.figure import Figure

    of_models = _by_workload(results["cases"])
    panels = {title: cases[:MAX_CASES] for title, cases in of_models.items()} or {"": results["cases"]}
    heights = [sum(len(_rivals(case)) + GAP for case in cases) for cases in panels.values()]
    figure = Figure(figsize=(9, 0.7 + BAR_INCHES * sum(heights) + 0.6 * len(panels)), layout="constrained")
    column: Any = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, cases) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, cases)
    notes = "Random weights." if of_models else ""
    if left_out := sum(len(cases[MAX_CASES:]) for cases in of_models.values()):
        notes += f" The tables have {left_out} more of these cases."
    figure.supxlabel(f"Times as fast as stock (the line). {notes}\n{describe_machine(results)}", fontsize=8)
    figure.savefig(path, dpi=120, bbox_inches="tight")


def _by_workload(cases: list[Case]) -> dict[str, list[Case]]:
    found: dict[str, list[Case]] = {title: [] for title in (*WORKLOADS, "Encoding")}
    for case in cases:
        title = next((title for title, word in WORKLOADS.items() if word in case["name"]), "Encoding")
        if case["part"] == "models" or (case["part"], title) == ("training", "Training"):
            found[title].append(case)
    return {title: each for title, each in found.items() if each}


def _rivals(case: Case) -> list[str]:
    return sorted(
        case["contenders"].keys() - {STOCK}, key=lambda name: (not name.startswith(OURS), name in LIMITS, name.lower())
    )


def _draw_panel(axes: Any, title: str, cases: list[Case]) -> None:
    place, middles = 0.0, []
    for case in cases:
        names = _rivals(case)
        middles.append(place + (len(names) - 1) / 2)
        for offset, name in enumerate(names):
            _draw_bar(axes, place + offset, case, name)
        place += len(names) + GAP
    axes.set_yticks(middles, [case["name"].replace(", ", "\n", 1) for case in cases], fontsize=8, parse_math=False)
    axes.set_ylim(place - GAP - 0.3, -0.7)
    axes.set_xlim(0, 1.45 * max(1, *(speed_over(case, name, STOCK) for case in cases for name in _rivals(case))))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=3)
    for column, heading in ((BITS_COLUMN, "Same bits"), (FIRST_CALL_COLUMN, "First call")):
        axes.text(column, 1.01, heading, transform=axes.transAxes, ha="center", va="bottom", fontsize=8, color="grey")


def _draw_bar(axes: Any, place: float, case: Case, name: str) -> None:
    speed, identical = speed_over(case, name, STOCK), case["contenders"][name]["identical"]
    hatch = "////" if identical is False else ""
    axes.barh(place, speed, 0.95, color=COLOURS.get(name, "#aaaaaa"), hatch=hatch, edgecolor="white")
    style = {"va": "center", "fontsize": 8, "fontweight": "bold" if name == OURS else "normal", "parse_math": False}
    label = f"{name} (the limit)" if name in LIMITS else re.sub(f"^{OURS}", "hf_fastnorm", name)
    axes.annotate(f"{speed:.2f}x {label}", (max(speed, 1), place), (3, 0), textcoords="offset points", **style)
    first_call = case["contenders"][name].get("first_call_microseconds")
    cells = {
        BITS_COLUMN: {True: "yes", False: "no", None: ""}[identical],
        FIRST_CALL_COLUMN: "" if first_call is None else f"{first_call / 1e6:.1f} s",
    }
    for column, text in cells.items():
        axes.text(column, place, text, transform=axes.get_yaxis_transform(), ha="center", **style)
