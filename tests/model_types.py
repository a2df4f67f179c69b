"""Small models of many types (tiny_models.json). Run this file to print docs/model-types.md."""

import json
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from replaying import generated, layers, replayed_calls
from support import all_calls, randomise_norms, tokens
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_fastnorm import compare, patch_model, report, verify

ENTRIES = {entry["model_type"]: entry for entry in json.loads(Path(__file__).with_name("tiny_models.json").read_text())}
STOCK_FAILS = {("inkling2_loop_text", torch.bfloat16)}  # multiplies float32 by bfloat16 matrices
CANNOT_GENERATE = {"inkling2_loop_text"}  # stock looks past the end of an embedding
GENERATES_ONLY_IN_FLOAT32 = {"xlnet"}


class StockFails(Exception):
    """The unpatched model does not build or run, so there is nothing to compare with."""


def build(model_type, dtype, device):
    """A model that runs, and inputs for it."""
    entry = ENTRIES[model_type]
    inputs = {"input_ids": tokens(device)}
    if entry["task"] == "seq2seq":
        inputs["decoder_input_ids"] = tokens(device, length=5)
    try:
        config = AutoConfig.for_model(model_type, **entry["config"])
        model = (AutoModelForCausalLM if entry["task"] == "causal_lm" else AutoModel).from_config(config)
        model = randomise_norms(model).to(device, dtype).eval()
        with torch.no_grad():
            model(**inputs)
    except Exception as error:
        raise StockFails(f"{type(error).__name__}: {str(error).splitlines()[0][:100]}") from error
    return model, inputs


def left_alone(model, kind="norm"):
    """Why regions of this model, once it has run, are not on a kernel."""
    fallbacks = {label for label in all_calls(model, kind) if label.startswith("original code")}
    return sorted(fallbacks | set(report(model).skipped.values() if kind == "norm" else ()))


def runs_on_kernel(model, kind, device):
    return any(label.startswith(device) for label in all_calls(model, kind))


def has_rotary(model, inputs):
    """Found apart from the package: by the names of the functions that the unpatched model calls."""
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
    try:
        with torch.no_grad():
            model(**inputs)
    finally:
        sys.setprofile(None)
    return any(re.search("apply.*(rotary|rope)", name) for name in called)


def has_gated_mlp(model):
    """Found apart from the package: by the names of a dense MLP's projections. Gates of experts have none."""
    names = "gate_proj|gate_up_proj|w3|wi_1|gate_fc|input_linear|Wi"
    linears = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return any(
        re.search(rf"(mlp|ffn|feed_forward|DenseReluDense|shared_experts?|mlp_block)\.({names})$", name)
        for name in linears
    )


@torch.no_grad()
def repeated_outputs(model, inputs):
    """The logits at each step of `generate`, or else the outputs of several calls with one shape."""
    if model.can_generate():
        return generated(model, 8, input_ids=inputs["input_ids"])
    return [model(**{name: each.roll(step) for name, each in inputs.items()})[0] for step in range(7)]


def unit_of(model):
    """What the layers that were replayed were last replayed with."""
    found = [layer for layer in layers(model) if replayed_in(layer)]
    names = {"" if layer["unit"] == "" else re.sub(r"\d+", "*", layer["unit"] or "parts of layers") for layer in found}
    return ", ".join(sorted("the model" if not name else name if " " in name else f"`{name}`" for name in names))


def replayed_in(layer):
    return any(label.startswith("replayed") for label in layer["calls"])


DEVICES = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
KINDS = {"rotary": "a rotary embedding", "activation": "a dense gated MLP"}
GENERATES = "generates"


def table_row(model_type):
    """The row, and what it adds to the totals."""
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    dtype = torch.float32 if (model_type, torch.bfloat16) in STOCK_FAILS else torch.bfloat16
    verdicts, reasons, served = set(), [], {kind: [] for kind in (*KINDS, GENERATES)}
    for device in DEVICES:
        torch.manual_seed(0)
        model, inputs = build(model_type, dtype, device)
        has = {"rotary": has_rotary(model, inputs), "activation": has_gated_mlp(model)}
        has[GENERATES] = model.can_generate()
        verdicts.add(str(verify(patch_model(model), **inputs)))
        reasons += [
            each.removeprefix("original code: ") for kind in ("norm", *KINDS) for each in left_alone(model, kind)
        ]
        for kind in KINDS:
            served[kind] += [device] * runs_on_kernel(model, kind, device)
        if model_type not in CANNOT_GENERATE:
            model = model.float() if model_type in GENERATES_ONLY_IN_FLOAT32 else model
            verdicts.add(str(compare(model, partial(repeated_outputs, inputs=inputs))))
        served[GENERATES] += [device] * bool(replayed_calls(model))

    found = report(model)
    names = Counter(text.split(";")[0] for text in found.patched.values())
    norms = "; ".join(f"{count} {name}" for name, count in names.items())
    devices = [", ".join(served[kind]) or ("none" if has[kind] else "") for kind in served]
    left = "; ".join(dict.fromkeys(reason for reason in reasons if "left to torch" not in reason))
    cells = [model_type, "; ".join(sorted(verdicts)), norms, str(len(found.fused)), *devices, unit_of(model), left]
    return f"| {' | '.join(cells)} |", Counter(
        (kind, each) for kind in served if has[kind] for each in (None, *served[kind])
    )


if __name__ == "__main__":
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 4), get_context("spawn")) as pool:
        rows, counts = zip(*pool.map(table_row, ENTRIES), strict=True)
    totals = sum(counts, Counter())
    hardware = " and ".join(torch.cuda.get_device_name() if each == "cuda" else "CPU" for each in DEVICES)
    print("# Model types\n")
    print(f"Written by `make model-table`: {len(rows)} small random models in bfloat16, on {hardware},")
    print(f"with torch {torch.__version__} and Transformers {transformers.__version__}.")
    print("Nothing in the package names these types. What the columns mean is in [models.md](models.md).\n")
    print(f"| Types with | In all | {' | '.join(f'Served on {each}' for each in DEVICES)} |")
    print("|---|---|" + "---|" * len(DEVICES))
    for kind, words in {**KINDS, GENERATES: "`generate`, to be replayed"}.items():
        print(f"| {words} | {' | '.join(str(totals[kind, each]) for each in (None, *DEVICES))} |")
    print("\n| Type | Outputs | Patched norms | Fused adds | Rotary | Activation | Replay | Unit | Left alone |")
    print("|---|---|---|---|---|---|---|---|---|", *rows, sep="\n")
