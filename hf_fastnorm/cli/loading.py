"""Loads the model that the user names, whatever its kind, with whatever prepares its inputs."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import raise_if_foreign
from .console import first_line

_PEFT_TASKS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any = None
    processor: Any = None  # for images or sound, with or without text


def load(name: str, device: torch.device, dtype: torch.dtype | None, trust_remote_code: bool) -> Loaded:
    """In the checkpoint's dtype unless one is given. Transformers warns of any weights that the checkpoint lacks."""
    name = os.path.expanduser(name)
    if Path(name).is_file():
        raise ValueError("it is a file: name the model's folder")
    if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise ValueError("there is no such folder")
    try:
        model, sources = _load_model(name, dtype, trust_remote_code)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise ValueError(f"there is no such folder, and from the Hub: {first_line(error)}") from error
    for module in model.modules():
        if vars(module).get("_use_kernels"):
            module.use_kernels = False  # the comparison is with the model's own PyTorch code
    return Loaded(model.to(device).eval(), *_preparers(sources, trust_remote_code))


def _load_model(name: str, dtype: torch.dtype | None, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """With the places that may hold its tokenizer."""
    from transformers.utils import find_adapter_config_file

    options = {"dtype": dtype or "auto", "trust_remote_code": trust_remote_code}
    if find_adapter_config_file(name):
        model = _load_adapter(name, options)
        return model, [name, model.get_base_model().name_or_path]
    return _class_of(name, trust_remote_code).from_pretrained(name, **options), [name]


def _class_of(name: str, trust_remote_code: bool) -> Any:
    """The class that was saved, so that its head is checked too."""
    import transformers

    described, _ = transformers.PretrainedConfig.get_config_dict(name)
    architectures, remote = described.get("architectures") or (), described.get("auto_map", {})
    if remote and not trust_remote_code and described.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError("it comes with code of its own. If you trust that, pass --trust-remote-code")
    for architecture in architectures:
        for loader, place in remote.items() if trust_remote_code else ():
            if loader.startswith("AutoModel") and place.endswith(f".{architecture}") and hasattr(transformers, loader):
                return getattr(transformers, loader)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    generates = any(each.endswith(("CausalLM", "LMHeadModel")) for each in architectures)
    return transformers.AutoModelForCausalLM if generates else transformers.AutoModel


def _load_adapter(name: str, options: dict[str, Any]) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise ValueError("it is a PEFT adapter: install peft")
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    loader = getattr(peft, "AutoPeftModel" + _PEFT_TASKS.get(config.task_type or "", ""))
    model = loader.from_pretrained(name, is_trainable=not config.is_prompt_learning, **options)
    if config.is_prompt_learning:  # which PEFT will only load frozen
        model.prompt_encoder.requires_grad_()
    return model


def _preparers(sources: list[str], trust_remote_code: bool) -> tuple[Any, Any]:
    """The tokenizer and the processor, each from the first source that has one."""
    import transformers

    def first(loaders: tuple[Any, ...], is_usable: Any) -> Any:
        for source in sources:
            for loader in loaders:
                try:
                    if is_usable(found := loader.from_pretrained(source, trust_remote_code=trust_remote_code)):
                        return found
                except Exception as error:  # no such files, or no library for them. Random inputs serve as well.
                    raise_if_foreign(error)
        return None

    processors = transformers.AutoProcessor, transformers.AutoImageProcessor, transformers.AutoFeatureExtractor
    return (
        # A folder with no tokenizer files can still give a tokenizer, with next to no vocabulary.
        first((transformers.AutoTokenizer,), lambda tokenizer: len(tokenizer) > 16),
        first(processors, lambda processor: not isinstance(processor, transformers.PreTrainedTokenizerBase)),
    )
