"""Inside a program under `hf-fastnorm run`: patches each model that it loads, and keeps track of them.

This is the one place that wraps something of Transformers'.
"""

from __future__ import annotations

import threading
import weakref
from functools import wraps
from typing import Any

from torch import nn

from ..patching.model import patch_model
from ..patching.report import Draft, Report


class LoadedModels:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options  # of `patch_model`
        # The program decides when a model is freed. The draft keeps its counts beyond that.
        self._models: list[tuple[str, weakref.ref[nn.Module], Draft]] = []
        self._thread = threading.local()

    def watch(self, model_class: Any) -> None:
        load = model_class.from_pretrained.__func__

        @wraps(load)
        def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_loading", False):  # a part of a model, which is patched with the whole
                return load(cls, *args, **kwargs)
            self._thread.is_loading = True
            try:
                loaded = load(cls, *args, **kwargs)
            finally:
                self._thread.is_loading = False
            self._patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # a tuple with output_loading_info
            return loaded

        model_class.from_pretrained = classmethod(from_pretrained)

    def _patch(self, model: Any) -> None:
        patch_model(model, **self._options)
        name = " from ".join(filter(None, [type(model).__name__, model.name_or_path]))
        self._models.append((name, weakref.ref(model), Draft(model)))

    def reports(self) -> list[tuple[str, Report]]:
        """A model that is still there may have been moved, wrapped or patched again since it was loaded."""
        return [
            (name, (draft if (model := reference()) is None else Draft(model)).finish())
            for name, reference, draft in self._models
        ]
