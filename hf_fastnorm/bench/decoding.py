"""Cases that wait for the host: `generate()`, and encoders on short inputs."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import patch_model, report
from . import peers
from .architectures import with_lora
from .models import compile_config, embed, generate, new_model, padded, prompt, shared_model, static_decoding
from .operations import Cases
from .timing import OURS, READING, STOCK, Case, Entries, Work, measure_from_cold, wall_clock

PROMPTS, NEW_TOKENS = {"cuda": 128, "cpu": 8}, 48  # on a CPU a long prompt would take much of the time
NO_REPLAY = "ours, replay=False"


def _contenders(stock: Any) -> dict[str, Any]:
    ours, plain = (patch_model(peers.sharing_weights(stock), replay=each) for each in ("auto", False))
    return {STOCK: stock, OURS: ours, NO_REPLAY: plain}


def _decode(model: Any, inputs: dict[str, Any], call: int) -> Any:
    return generate(model, inputs, NEW_TOKENS).logits


def _measured(work: dict[str, Work], ours: Any, rounds: int, calls: int = 1) -> Entries:
    entries = measure_from_cold(Case(work, wall_clock(calls, warm_ups=int(calls > 1)), rounds))
    entries[OURS]["held_bytes"] = report(ours).to_dict()["replay"]["held_bytes"]
    return entries


def _decoding(load: Callable[[], Any], batch: int, device: torch.device, compiles: bool) -> Entries:
    models, inputs = _contenders(load()), prompt(batch, length := PROMPTS[device.type], device)
    work: dict[str, Work] = {key: partial(_decode, model, inputs) for key, model in models.items()}
    if compiles:
        torch.compiler.reset()
        work[peers.COMPILED] = static_decoding(
            models[STOCK], inputs, NEW_TOKENS, length + NEW_TOKENS, compile_config=compile_config()
        )
    if device.type == "cpu":
        work[READING] = _reading(models[STOCK])
    # With cuDNN's attention, stock does not repeat its own bits on a padded batch.
    uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(uses_cudnn and batch == 1)
    try:
        return _measured(work, models[OURS], rounds=5)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)


def _reading(model: Any) -> Work:
    """As many bytes as its matrices hold, once for each token."""
    size = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    memory = torch.ones(size // 4)
    return lambda call: [memory.sum() for _ in range(NEW_TOKENS)]


def _with_lora(name: str, device: torch.device) -> Any:
    return with_lora(new_model(name, device)).eval()


def _with_hooks(name: str, device: torch.device) -> Any:
    """Each layer keeps the last output of its MLP's last projection, as a probe of activations does."""
    model, kept = new_model(name, device), {}

    def keep(module: Any, inputs: Any, output: Tensor) -> None:
        kept[module] = output

    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(keep)
    return model


def _encoding(name: str, shape: tuple[int, int], device: torch.device) -> Entries:
    models, inputs = _contenders(shared_model(name, device)), padded(*shape, device, slice(-shape[1] // 4, None))
    work: dict[str, Work] = {key: partial(embed, inputs, model) for key, model in models.items()}
    if device.type == "cuda":
        torch.compiler.reset()
        compiled = torch.compile(peers.sharing_weights(models[STOCK]), mode="reduce-overhead")
        work[peers.COMPILED] = partial(embed, inputs, compiled)
    return _measured(work, models[OURS], calls=10, rounds=15)


def decoding_cases(device: torch.device) -> Cases:
    tokens, on_gpu = f"decode {PROMPTS[device.type]} + {NEW_TOKENS} tokens", device.type == "cuda"
    if on_gpu:
        for name in ("llama-3.1-8b", "gemma-3-1b", "qwen3-0.6b"):
            yield f"{name}, {tokens}", partial(_decoding, partial(shared_model, name, device), 1, device, True)
        load = partial(shared_model, "qwen3-0.6b", device)
        yield f"qwen3-0.6b, padded batch of 16, {tokens}", partial(_decoding, load, 16, device, True)
        load = partial(new_model, "granite-3.1-1b-a400m", device)
        yield f"granite-3.1-1b-a400m (experts), {tokens}", partial(_decoding, load, 1, device, False)
        load = partial(_with_hooks, "qwen3-0.6b", device)
        yield f"qwen3-0.6b with a hook in each layer, {tokens}", partial(_decoding, load, 1, device, False)
        if importlib.util.find_spec("peft"):
            load = partial(_with_lora, "qwen3-0.6b", device)
            yield f"qwen3-0.6b with LoRA, {tokens}", partial(_decoding, load, 1, device, False)
    else:
        for dtype in (torch.float32, torch.bfloat16):
            load = partial(new_model, "smollm2-135m", device, dtype)
            title = f"smollm2-135m in {str(dtype).removeprefix('torch.')}, {tokens}"
            yield title, partial(_decoding, load, 1, device, True)
        load = partial(new_model, "smollm2-135m", device, torch.bfloat16)
        yield f"smollm2-135m in bfloat16, padded batch of 4, {tokens}", partial(_decoding, load, 4, device, False)
        load = partial(new_model, "qwen3-0.6b", device, torch.bfloat16)
        yield f"qwen3-0.6b in bfloat16, {tokens}", partial(_decoding, load, 1, device, False)
        load = partial(_with_hooks, "smollm2-135m", device)
        yield f"smollm2-135m with a hook in each layer, {tokens}", partial(_decoding, load, 1, device, False)
    encoder, shapes = ("bert-base", ((1, 32), (8, 128))) if on_gpu else ("minilm-l6", ((1, 16),))
    for shape in shapes:
        yield "{}, {} x {} with a mask".format(encoder, *shape), partial(_encoding, encoder, shape, device)
