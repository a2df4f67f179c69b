"""Makes up a batch for any model: the prompt, a picture of noise, a second of noise, or several of these."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .loading import Loaded

Inputs = dict[str, Any]

IMAGE_SIDE, SAMPLING_RATE = 224, 16_000  # where the model names none
DECODER_TOKENS = 8
SPECIAL_TOKENS = 3  # without a tokenizer, a prompt is this many random tokens and one for each word


def inputs_for(loaded: Loaded, prompt: str, batch: int, length: int | None = None) -> Inputs:
    """With a `length`, a text model's input is repeated or cut to so many tokens."""
    model, tokenizer, processor = loaded
    torch.manual_seed(0)
    if processor is not None:
        inputs = _processed(loaded, prompt, batch)
    else:
        inputs = _random_media(model, batch)
        if model.main_input_name == "input_ids":
            inputs["input_ids"] = _tokens(model, tokenizer, prompt, length).repeat(batch, 1)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if model.config.is_encoder_decoder and not model.can_generate() and _takes(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = random_tokens(model, batch, DECODER_TOKENS)
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        if isinstance(value, Tensor)
        else value
        for name, value in inputs.items()
    }


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, length))


def _takes(model: Any, name: str) -> bool:
    bare = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper takes anything
    return name in inspect.signature(bare.forward).parameters


def _tokens(model: Any, tokenizer: Any, prompt: str, length: int | None) -> Tensor:
    if tokenizer is None:
        return random_tokens(model, 1, length or SPECIAL_TOKENS + len(prompt.split()))
    if tokenizer.chat_template and model.can_generate():
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    tokens = encoded["input_ids"]
    if not tokens.numel():
        raise ValueError("the prompt has no tokens")
    return tokens.repeat(1, length)[:, :length] if length else tokens


def _processed(loaded: Loaded, prompt: str, batch: int) -> Inputs:
    model, _, processor = loaded
    noise = np.random.default_rng(0)
    parts: list[Any] = [
        processor,
        *(getattr(processor, name, None) for name in ("image_processor", "feature_extractor")),
    ]
    takes_images = any("pixel_values" in getattr(part, "model_input_names", ()) for part in parts)
    given: Inputs
    if takes_images:
        given = {"images": list(noise.integers(256, size=(batch, IMAGE_SIDE, IMAGE_SIDE, 3), dtype=np.uint8))}
    else:
        rate = next((part.sampling_rate for part in parts if hasattr(part, "sampling_rate")), SAMPLING_RATE)
        name = "audio" if hasattr(processor, "feature_extractor") else _first_parameter(processor)
        given = {name: list(noise.standard_normal((batch, rate), dtype=np.float32) / 10), "sampling_rate": rate}
    if hasattr(processor, "tokenizer") and _takes(model, "input_ids"):
        medium = "image" if takes_images else "audio"
        given["text"] = [_prompt_with(medium, processor, prompt)] * batch
        if takes_images and getattr(processor, "image_token", None):  # these want each prompt's images in a list
            given["images"] = [[image] for image in given["images"]]
    made = processor(**given, return_tensors="pt")
    # Some tokenizers give these to any model, and `generate` refuses what the model has no use for.
    return {name: value for name, value in made.items() if name != "token_type_ids" or _takes(model, name)}


def _first_parameter(function: Any) -> str:
    return next(iter(inspect.signature(function).parameters))


def _prompt_with(medium: str, processor: Any, prompt: str) -> str:
    if getattr(processor, "chat_template", None):
        chat = [{"role": "user", "content": [{"type": medium}, {"type": "text", "text": prompt}]}]
        return processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return f"{getattr(processor, f'{medium}_token', None) or ''}{prompt}"


def _random_media(model: Any, batch: int) -> Inputs:
    """From the model's configuration, where there is no processor. A model that chats about images gets only text."""
    config, name = model.config, model.main_input_name
    if name == "input_values":
        return {name: torch.randn(batch, SAMPLING_RATE)}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "pixel_values" or (_takes(model, "pixel_values") and not model.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", IMAGE_SIDE)
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(batch, getattr(vision, "num_channels", 3), *sides)}
    if name != "input_ids":
        raise ValueError(f"it takes {name}, and has no processor to make that. Call hf_fastnorm.verify on it in Python")
    return {}
