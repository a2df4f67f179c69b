"""One chart from the benchmark's JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .results import Results, describe_machine, speed_over
from .timing import LIMITS, OURS, STOCK

COLOURS = {
    OURS: "#0b6e4f",
    "Liger": "#e08e0b",
    "F.rms_norm": "#7a8fb8",
    "torch.compile": "#b86a8f",
    "no norms": "#cccccc",
}


def plot(results: Results, path: Path) -> None:
    """Speed over stock: of the models if they were measured, else of every case."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    cases = [case for case in results["cases"] if case["part"] == "models"] or results["cases"]
    names = [name for name in dict.fromkeys(name for case in cases for name in case["contenders"]) if name != STOCK]
    colours = {name: COLOURS.get(name, f"C{index}") for index, name in enumerate(names)}
    figure = Figure(figsize=(9, 1.2 + 0.13 * len(cases) * (len(names) + 1)), layout="constrained")
    axes: Any = figure.subplots()
    height = 0.85 / max(len(names), 1)
    for row, case in enumerate(cases):
        for place, name in enumerate(name for name in names if name in case["contenders"]):
            speed, differs = speed_over(case, name, STOCK), case["contenders"][name]["identical"] is False
            bars = axes.barh(
                row + place * height, speed, height, color=colours[name], hatch="////" * differs, edgecolor="white"
            )
            axes.bar_label(
                bars, [f"{speed:.2f}x"], padding=2, fontsize=7, fontweight="bold" if name == OURS else "normal"
            )
    axes.set_yticks([row + 0.425 - height / 2 for row in range(len(cases))], [case["name"] for case in cases])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed over stock\n{describe_machine(results)}", fontsize=8)
    labels = {
        name: "hf_fastnorm" if name == OURS else f"{name} (the limit)" if name in LIMITS else name for name in names
    }
    handles = [Patch(color=colours[name], label=labels[name]) for name in names]
    handles.append(Patch(facecolor="grey", edgecolor="white", hatch="////", label="changes the outputs"))
    figure.legend(handles=handles, frameon=False, loc="outside upper center", ncols=len(handles), fontsize=8)
    figure.savefig(path, dpi=120)
