"""Names the usual mistakes in the arguments of `patch_model`, `report`, `verify` and `compare`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..errors import ignoring

_EXAMPLE = "compare(model, lambda model: model.generate(**inputs))"


def require_module(model: object) -> None:
    if isinstance(model, nn.Module):
        return
    given = type(model).__name__
    if isinstance(model, str | os.PathLike):
        given += f": load it first, as with AutoModel.from_pretrained({str(model)!r})"
    elif isinstance(model, type):
        given = f"the class {model.__name__}: load or build a model first"
    elif isinstance(getattr(model, "__self__", None), nn.Module):
        given += ": pass the model itself"
    elif isinstance(getattr(model, "model", None), nn.Module):
        given += ": pass its `.model`"
    elif isinstance(model, list | tuple) and any(isinstance(part, nn.Module) for part in model):
        given += ": pass one model at a time"
    elif isinstance(model, Mapping | Tensor | FunctionType):
        given += ": the model comes first"
    raise TypeError(f"model must be a torch.nn.Module, not {given}")


def require_work(model: nn.Module, work: Any) -> None:
    if isinstance(work, nn.Module):
        raise TypeError(f"compare takes one model, which it runs patched and as stock, and then a function: {_EXAMPLE}")
    problem = None
    if not callable(work):
        problem = f"not {type(work).__name__}"
    elif getattr(work, "__self__", None) is model:
        problem = "not one of its methods"
    else:
        try:
            with ignoring(ValueError):  # a built-in may have no signature
                inspect.signature(work, follow_wrapped=False).bind(model)
        except TypeError:
            problem = "as its only argument"
    if problem:
        raise TypeError(f"work must be a function that takes the model, {problem}. For example: {_EXAMPLE}")


def require_untimed(model: nn.Module, kwargs: dict[str, Any]) -> None:
    """Transformers' models ignore a keyword that they do not know."""
    if "timed" in kwargs and "timed" not in inspect.signature(model.forward).parameters:
        raise TypeError("verify does not time: use compare(model, lambda model: model(**inputs), timed=True)")


def mistake_in_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Guesses why `model(*args, **kwargs)` has failed. Ask only afterwards: some models take such things."""
    if not args and not kwargs:
        return "verify needs the model's inputs too: verify(model, **inputs)"
    first = args[0] if args else next(iter(kwargs.values()))
    item = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(first, nn.Module):
        return "verify takes one model, which it runs patched and as stock, and then its inputs"
    if isinstance(item, str):
        return "verify takes tensors, not text: tokenise it, or give compare a function that takes the model"
    if isinstance(first, Mapping):
        is_transformer = hasattr(model, "main_input_name")
        return "verify passes its arguments on, so unpack them: verify(model, **inputs)" if is_transformer else None
    if callable(first):
        return "verify takes the model's inputs. For a function, use compare(model, work)"
    if isinstance(first, list | np.ndarray) and isinstance(item, int | list | np.ndarray):
        return f'verify takes tensors, not {type(first).__name__}: tokenise with return_tensors="pt"'
    if isinstance(first, Tensor) and first.ndim == 1 and not first.is_floating_point():
        return "the tokens have no batch dimension: pass tokens[None]"
    return None


def mistake_in_work(error: AttributeError) -> str | None:
    """A tokenizer's output raises one without a message when it is taken for a tensor."""
    if error.args or not isinstance(error.obj, Mapping):
        return None
    return f"work has passed a {type(error.obj).__name__} where a tensor belongs. Unpack it: {_EXAMPLE}"
