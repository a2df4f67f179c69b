"""Runs the benchmark's parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from tqdm import tqdm

from . import decoding, models, neighbours, operations, results, serving_forms, training
from .timing import Case, measure
from .traffic import Traffic, traffic_cases

PARTS: dict[str, Callable[[torch.device], operations.Cases]] = {
    "kernels": operations.kernel_cases,
    "activations": neighbours.activation_cases,
    "rotary": neighbours.rotary_cases,
    "host": operations.host_cases,
    "serving": serving_forms.serving_cases,
    "models": lambda device: chain(decoding.decoding_cases(device), models.model_cases(device)),
    "training": lambda device: chain(operations.backward_cases(device), training.training_cases(device)),
    "compiled": models.compiled_cases,
    "startup": models.startup_cases,
    "traffic": traffic_cases,
}


def run(
    parts: Sequence[str],
    device: torch.device,
    only: str = "*",
    path: Path | None = None,
    traffic: Traffic | None = None,
) -> results.Results:
    """Saves to `path` after every case, so that an interrupted run keeps what it has measured."""
    cases = PARTS | {"traffic": partial(traffic_cases, traffic=traffic or Traffic())}
    chosen = [(part, name, build) for part in parts for name, build in cases[part](device) if fnmatchcase(name, only)]
    if not chosen:
        raise ValueError(f"no case of {', '.join(parts)} matches {only!r}")
    found = results.new_results(device)
    with torch.no_grad(), tqdm(chosen, unit="case") as progress:
        for part, name, build in progress:
            progress.set_postfix_str(name)
            torch.manual_seed(0)
            case = build()
            found["cases"].append(
                {"part": part, "name": name, "contenders": measure(case) if isinstance(case, Case) else case}
            )
            del case
            if path is not None:
                results.save(found, path)
    return found
