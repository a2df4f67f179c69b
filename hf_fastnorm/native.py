"""The optional compiled extension."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch  # noqa: F401  (loaded first, so that the extension finds torch's OpenMP runtime)

extension: Any = None
failure: str | None = None
try:
    extension = importlib.import_module("hf_fastnorm._native")
    if not hasattr(extension, "multiply"):  # its newest function; a checkout can be ahead of its build
        extension, failure = None, "the compiled extension is out of date: reinstall hf_fastnorm"
except ModuleNotFoundError:
    failure = "the compiled extension was not built: install a C++ compiler (GCC or Clang), then reinstall hf_fastnorm"
    if sys.platform == "win32":
        failure = "the compiled extension was not built: there are no CPU kernels on Windows"
except ImportError as error:
    failure = f"the compiled extension does not load ({error}): reinstall hf_fastnorm"
