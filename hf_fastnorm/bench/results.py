"""The benchmark's JSON, and tables made from it."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import statistics
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .timing import LIMITS, OURS, STOCK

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
    draft.write_text(f'{head}, "cases": [\n{cases}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> Results:
    """Raises OSError, or ValueError with the place and the cause."""
    try:
        results = json.loads(path.read_bytes())
        newer = _field(results, "format", int, "the file") > FORMAT
        if not newer:
            _require_valid(results)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a results file of `hf-fastnorm bench`: {error}") from None
    if newer:
        raise ValueError(f"{path} was written by a newer hf_fastnorm (format {results['format']}): upgrade it")
    return results


def _require_valid(results: Results) -> None:
    hardware = _field(results, "hardware", dict, "the file")
    for key, kind in (("gpu", str | None), ("cpu", str), ("threads", int)):
        _field(hardware, key, kind, '"hardware"')
    _field(results, "versions", dict, "the file")
    if not _field(results, "cases", list, "the file"):
        raise ValueError("it has no cases")
    for number, case in enumerate(results["cases"], start=1):
        place = f"the case {_field(case, 'name', str, f'case {number}')!r}"
        _field(case, "part", str, place)
        contenders = _field(case, "contenders", dict, place)
        for name in (STOCK, OURS):
            _field(contenders, name, dict, place)
        for name, entry in contenders.items():
            _require_measured(entry, f"{name!r} in {place}")
        if len({len(entry["microseconds"]) for entry in contenders.values()}) > 1:
            raise ValueError(f"in {place} the contenders have different numbers of times")


def _require_measured(entry: Any, place: str) -> None:
    _field(entry, "identical", bool | None, place)
    if not (times := _field(entry, "microseconds", list, place)):
        raise ValueError(f"{place} has no times")
    for value in times:
        if type(value) not in (int, float) or not 0 < value < 2**63:
            raise ValueError(f"{place} has {_shown(value)} where a positive number belongs")
    for key in _AMOUNTS & entry.keys():
        if type(entry[key]) not in (int, float) or not 0 <= entry[key] < 2**63:
            raise ValueError(f'"{key}" of {place} is {_shown(entry[key])}, not a number from zero up')


_AMOUNTS = {  # optional
    *("first_call_microseconds", "start_up_microseconds"),
    *("peak_bytes", "held_bytes", "largest_batch", "estimated_batch"),
}
_KINDS = {
    int: "a whole number",
    str: "text",
    str | None: "text or null",
    bool | None: "true, false or null",
    list: "a list",
    dict: "an object",
}


def _field(holder: Any, key: str, kind: Any, place: str) -> Any:
    if not isinstance(holder, dict) or key not in holder:
        raise ValueError(f'{place} has no "{key}"')
    if not isinstance(holder[key], kind):
        raise ValueError(f'"{key}" of {place} is {_shown(holder[key])}, not {_KINDS[kind]}')
    return holder[key]


def _shown(value: Any) -> str:
    return textwrap.shorten(json.dumps(value), 40)


def speed_over(case: dict[str, Any], name: str, other: str) -> float:
    """How many times as fast `name` is: the median of the rounds' ratios."""
    times = [case["contenders"][key]["microseconds"] for key in (other, name)]
    return statistics.median(theirs / own for theirs, own in zip(*times, strict=True))


def duration(microseconds: float) -> str:
    if microseconds >= 1e7:
        return f"{microseconds / 1e6:.4g} s"
    return f"{microseconds:.4g} µs" if microseconds < 1e4 else f"{microseconds / 1e3:.4g} ms"


def describe_machine(results: Results) -> str:
    hardware, versions = results["hardware"], results["versions"]
    machine = hardware["gpu"] or f"{hardware['cpu']}, {hardware['threads']} threads"
    return f"{machine}; " + ", ".join(
        f"{name} {version}" for name, version in versions.items() if name != "hf_fastnorm"
    )


def markdown(results: Results) -> str:
    parts = dict.fromkeys(case["part"] for case in results["cases"])
    legend = (
        "Each cell: that contender's median time ± half the interquartile range; "
        "in bold, the speed of ours over it. ≠: not stock's bits."
    )
    tables = ("\n".join(_table(part, [case for case in results["cases"] if case["part"] == part])) for part in parts)
    return "\n\n".join([f"{describe_machine(results)}.\n{legend}", *tables]) + "\n"


def _table(part: str, cases: list[dict[str, Any]]) -> Iterator[str]:
    names = sorted(
        dict.fromkeys(name for case in cases for name in case["contenders"]),
        key=lambda name: (name != OURS, name != STOCK, name in LIMITS),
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
    text = duration(median)
    if len(times) > 1:
        low, _, high = statistics.quantiles(times, method="inclusive")
        text += f" ±{(high - low) / 2 / median:.0%}"
    if name != OURS and (len(times) > 1 or case["part"] == "traffic"):
        speed = speed_over(case, OURS, name)
        text += f", **{speed:.1%}**" if name in LIMITS else f", **{speed:.2f}x**"
    if "start_up_microseconds" in entry:
        text += f", start-up {entry['start_up_microseconds'] / 1e6:.2f} s"
    if "first_call_microseconds" in entry:
        text += f", first call {entry['first_call_microseconds'] / 1e6:.1f} s"
    if "peak_bytes" in entry:
        text += f", {entry['peak_bytes'] / 2**30:.1f} GiB"
    if entry.get("held_bytes"):
        text += f", holds {entry['held_bytes'] / 2**20:.0f} MiB"
    if "largest_batch" in entry:
        text += f", batch {entry['largest_batch']}"
    if "estimated_batch" in entry:
        text += f", batch ≈{entry['estimated_batch']}"
    if entry["identical"] is None and case["part"] == "traffic":
        text += ", bits unknown"
    return text + (" ≠" if entry["identical"] is False else "")
