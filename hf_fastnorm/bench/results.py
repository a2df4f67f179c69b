"""The benchmark's JSON, and tables made from it."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .timing import LIMITS, OURS

FORMAT = 1

Results = dict[str, Any]


def new_results(device: torch.device) -> Results:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("hf_fastnorm", "transformers", "triton", "liger_kernel"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = {"gpu": gpu, "cpu": _processor(), "threads": torch.get_num_threads()}
    return {"format": FORMAT, "hardware": hardware, "versions": versions, "cases": []}


def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def save(results: Results, path: Path) -> None:
    head = json.dumps({key: value for key, value in results.items() if key != "cases"})[:-1]
    cases = ",\n".join(json.dumps(case) for case in results["cases"])
    draft = path.with_name(path.name + ".part")
    draft.write_text(f'{head}, "cases": [\n{cases}\n]}}\n')
    draft.replace(path)


def load(path: Path) -> Results:
    """Raises ValueError or OSError."""
    try:
        results = json.loads(path.read_bytes())
        newer = results["format"] > FORMAT
        if not newer:
            markdown(results)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a results file of `hf-fastnorm bench` ({type(error).__name__}: {error})"
        ) from None
    if newer:
        raise ValueError(f"{path} was written by a newer hf_fastnorm (format {results['format']}): upgrade it")
    return results


def speed_over(case: dict[str, Any], name: str, other: str) -> float:
    """How many times as fast `name` is: the median of the rounds' ratios."""
    times = [case["contenders"][key]["microseconds"] for key in (other, name)]
    return statistics.median(theirs / own for theirs, own in zip(*times, strict=True))


def describe_machine(results: Results) -> str:
    hardware, versions = results["hardware"], results["versions"]
    machine = hardware["gpu"] or f"{hardware['cpu']}, {hardware['threads']} threads"
    return f"{machine}; " + ", ".join(
        f"{name} {version}" for name, version in versions.items() if name != "hf_fastnorm"
    )


def markdown(results: Results) -> str:
    parts = dict.fromkeys(case["part"] for case in results["cases"])
    legend = "Each cell: the median time ± half the interquartile range, then our speed over it. ≠: not stock's bits."
    tables = ("\n".join(_table(part, [case for case in results["cases"] if case["part"] == part])) for part in parts)
    return "\n\n".join([f"{describe_machine(results)}.\n{legend}", *tables]) + "\n"


def _table(part: str, cases: list[dict[str, Any]]) -> Iterator[str]:
    names = sorted(
        dict.fromkeys(name for case in cases for name in case["contenders"]),
        key=lambda name: (name != OURS, name in LIMITS),
    )
    yield f"| {part} | " + " | ".join(names) + " |"
    yield "|---" * (len(names) + 1) + "|"
    for case in cases:
        yield f"| {case['name']} | " + " | ".join(_cell(case, name) for name in names) + " |"


def _cell(case: dict[str, Any], name: str) -> str:
    if name not in case["contenders"]:
        return ""
    entry = case["contenders"][name]
    times = entry["microseconds"]
    median = statistics.median(times)
    text = f"{median:.4g} µs" if median < 1e4 else f"{median / 1e3:.4g} ms"
    if len(times) > 1:
        low, _, high = statistics.quantiles(times, method="inclusive")
        text += f" ±{(high - low) / 2 / median:.0%}"
        if name != OURS:
            speed = speed_over(case, OURS, name)
            text += f", **{speed:.1%}**" if name in LIMITS else f", **{speed:.2f}x**"
    if "peak_bytes" in entry:
        text += f", {entry['peak_bytes'] / 2**30:.1f} GiB"
    return text + (" ≠" if entry["identical"] is False else "")
