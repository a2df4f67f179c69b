"""One chart from the benchmark's JSON: each contender's speed, and whether it gives stock's bits."""

from __future__ import annotations

import math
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
HATCHES = {True: "", False: "////", None: ".."}  # by whether the bits are stock's
# By a word in the case's name. Any other case of the part "models" is an encoder's.
WORKLOADS = {"Decoding": "token", "Prefill": "prefill", "Training": " step"}
MAX_CASES = 3  # of one workload
JOBS_IN_A_ROW, MAX_JOBS = 3, 6

BAR_INCHES, GAP = 0.17, 0.6  # the gap between two cases is in bars
BITS_COLUMN, FIRST_CALL_COLUMN = 1.07, 1.2  # in widths of the axes


def plot(results: Results, path: Path) -> None:
    """Of traffic if that was measured, else of whole models, else of every case."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    traffic = [case for case in results["cases"] if case["part"] == "traffic"]
    notes = _draw_traffic(figure, traffic) if traffic else _draw_cases(figure, results["cases"])
    figure.supxlabel(f"Times as fast as stock (the line). {notes}\n{describe_machine(results)}", fontsize=8)
    figure.savefig(path, dpi=120, bbox_inches="tight")


def _draw_traffic(figure: Any, cases: list[Case]) -> str:
    """A panel for each job, with its passes side by side. Gives the notes for the caption."""
    jobs: dict[str, dict[str, Case]] = {}
    for case in cases:
        job, _, which = case["name"].rpartition(": ")
        jobs.setdefault(job, {})[which] = case
    shown, bars = [*jobs.items()][:MAX_JOBS], {}
    rows, columns = math.ceil(len(shown) / JOBS_IN_A_ROW), min(len(shown), JOBS_IN_A_ROW)
    figure.set_size_inches(3 * columns, 0.7 + 1.7 * rows)
    for place, (job, passes) in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for middle, case in enumerate(passes.values()):
            width = 0.8 / max(len(names := _rivals(case)), 2)
            for offset, name in enumerate(names):
                at = middle + (offset - (len(names) - 1) / 2) * width
                bar = bars[_label(name)] = axes.bar(at, speed_over(case, name, STOCK), width, **_fill(case, name))
                axes.bar_label(bar, fmt="%.2f", fontsize=8, fontweight="bold" if name == OURS else "normal")
        axes.set_xticks(range(len(passes)), [*passes], fontsize=8, parse_math=False)
        axes.set_yticks([])
        axes.margins(y=0.15)
        axes.axhline(1, color="black", linewidth=0.8, zorder=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_title(job, fontsize=9, parse_math=False)
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=len(bars), frameon=False)
    left_out = f" The tables have {len(jobs) - MAX_JOBS} more of these jobs." * (len(jobs) > MAX_JOBS)
    is_unknown = any(each["identical"] is None for case in cases for each in case["contenders"].values())
    unknown = " Dotted: unknown, as stock did not repeat its own." if is_unknown else ""
    return f"Hatched: not stock's bits.{unknown} Random weights.{left_out}"


def _draw_cases(figure: Any, all_cases: list[Case]) -> str:
    """A bar for each contender, with its first call beside it. Gives the notes for the caption."""
    of_models = _by_workload(all_cases)
    panels = {title: cases[:MAX_CASES] for title, cases in of_models.items()} or {"": all_cases}
    heights = [sum(len(_rivals(case)) + GAP for case in cases) for cases in panels.values()]
    figure.set_size_inches(9, 0.7 + BAR_INCHES * sum(heights) + 0.6 * len(panels))
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, cases) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, cases)
    notes = "Random weights." if of_models else ""
    if left_out := sum(len(cases[MAX_CASES:]) for cases in of_models.values()):
        notes += f" The tables have {left_out} more of these cases."
    return notes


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


def _label(name: str) -> str:
    return f"{name} (the limit)" if name in LIMITS else re.sub(f"^{OURS}", "hf_fastnorm", name)


def _fill(case: Case, name: str) -> dict[str, str]:
    hatch = "" if name in LIMITS else HATCHES[case["contenders"][name]["identical"]]
    return {"color": COLOURS.get(name, "#aaaaaa"), "hatch": hatch, "edgecolor": "white"}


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
    axes.barh(place, speed, 0.95, **_fill(case, name))
    style = {"va": "center", "fontsize": 8, "fontweight": "bold" if name == OURS else "normal", "parse_math": False}
    axes.annotate(f"{speed:.2f}x {_label(name)}", (max(speed, 1), place), (3, 0), textcoords="offset points", **style)
    first_call = case["contenders"][name].get("first_call_microseconds")
    cells = {
        BITS_COLUMN: {True: "yes", False: "no", None: ""}[identical],
        FIRST_CALL_COLUMN: "" if first_call is None else f"{first_call / 1e6:.1f} s",
    }
    for column, text in cells.items():
        axes.text(column, place, text, transform=axes.get_yaxis_transform(), ha="center", **style)
