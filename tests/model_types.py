"""Small models of many types (tiny_models.json). Run this file to print the table of docs/models.md."""

import json
from collections import Counter
from pathlib import Path

import torch
import transformers
from support import norm_calls, randomise_norms, tokens
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_fastnorm import patch_model, report, verify

ENTRIES = {entry["model_type"]: entry for entry in json.loads(Path(__file__).with_name("tiny_models.json").read_text())}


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


def left_alone(model):
    """Why norms of this model, once it has run, are not on a kernel."""
    fallbacks = {label for calls in norm_calls(model).values() for label in calls if label.startswith("original code")}
    return sorted(fallbacks | set(report(model).skipped.values()))


def table_row(model_type):
    torch.manual_seed(0)
    model, inputs = build(model_type, torch.float32, "cpu")
    verdict = verify(patch_model(model), **inputs)
    found = report(model)
    recipes = Counter(text.split(";")[0] for text in found.patched.values())
    norms = ", ".join(f"{count} {recipe}" for recipe, count in recipes.items())
    return f"| {model_type} | {verdict} | {norms} | {len(found.fused)} | {'; '.join(left_alone(model))} |"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print("# Model types\n")
    print(f"Written by `make model-table`: small random models, float32, CPU, Transformers {transformers.__version__}.")
    print("Nothing in the package names these types. What the columns mean is in [models.md](models.md).\n")
    print("| Type | Outputs | Patched norms | Modules with a fused add | Left alone |\n|---|---|---|---|---|")
    for name in ENTRIES:
        print(table_row(name))
