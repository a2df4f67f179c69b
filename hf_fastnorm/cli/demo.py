"""`hf-fastnorm MODEL`: patches a model, and shows that it gives the same outputs and how much sooner."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..bench.architectures import random_tokens
from ..bench.models import generate
from ..bench.peers import sharing_weights
from ..bench.results import speed_over
from ..bench.timing import OURS, STOCK, Case, measure, wall_clock
from ..patching.model import patch_model
from ..patching.report import report


def load(name: str, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model, in the checkpoint's dtype unless one is given, and its tokenizer if it has one."""
    import transformers

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError("there is no such folder")
    config = transformers.AutoConfig.from_pretrained(name)
    heads = " ".join(config.architectures or ())
    if "EncoderModel" in heads:
        loader = transformers.AutoModelForTextEncoding
    elif config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    else:
        loader = (
            transformers.AutoModelForCausalLM
            if any(head in heads for head in ("CausalLM", "LMHead", "ConditionalGeneration"))
            else transformers.AutoModel
        )
    model = loader.from_pretrained(name, dtype=dtype or "auto")
    if getattr(model, "use_kernels", False):
        model.use_kernels = False  # the comparison is with the model's own PyTorch code
    if model.main_input_name != "input_ids":
        raise ValueError(f"it takes {model.main_input_name}, not text: call patch_model and verify on it in Python")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError):
        tokenizer = None
    # A folder with no tokenizer files can still give a tokenizer, with next to no vocabulary.
    return model.to(device).eval(), tokenizer if tokenizer is not None and len(tokenizer) > 16 else None


def _inputs(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    if tokenizer is None:
        tokens = random_tokens(1, 8, model.device) % model.get_input_embeddings().num_embeddings
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if tokenizer.chat_template and model.can_generate():
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    return {name: encoded[name].to(model.device) for name in ("input_ids", "attention_mask")}


@torch.no_grad()
def show(stock: Any, tokenizer: Any, prompt: str, new_tokens: int) -> bool:
    """Prints what it finds, and returns whether the outputs are identical."""
    patched, inputs, generates = (
        patch_model(sharing_weights(stock)),
        _inputs(stock, tokenizer, prompt),
        stock.can_generate(),
    )

    def run(model: Any, call: int) -> Any:
        if not generates:
            return model(**inputs)[0]
        generated = generate(model, inputs, new_tokens)
        return generated.sequences, generated.logits

    first = run(patched, 0)
    print(report(patched), end="\n\n")
    if generates and tokenizer is not None:
        print(
            prompt,
            tokenizer.decode(first[0][0, -new_tokens:], skip_special_tokens=True).strip(),
            sep="\n> ",
            end="\n\n",
            flush=True,
        )

    clock = wall_clock(1 if generates else 10, warm_ups=0)
    pairs = 5 if stock.device.type == "cpu" else 15  # a GPU waits for the host, whose speed varies from call to call
    measured = {"contenders": measure(Case({STOCK: partial(run, stock), OURS: partial(run, patched)}, clock, pairs))}
    identical = bool(measured["contenders"][OURS]["identical"])
    what = f"tokens and logits of {new_tokens} steps" if generates else "hidden states"
    verdict = "identical" if identical else "DIFFERENT"
    print(f"Outputs: {verdict} ({what}, {str(stock.dtype).removeprefix('torch.')} on {stock.device})")
    print(f"Speed: {speed_over(measured, OURS, STOCK):.2f}x stock (median of {pairs} interleaved pairs)")
    return identical
