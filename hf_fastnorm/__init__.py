"""Fused kernels for HuggingFace Transformers that give the same bits.

The public surface is the names below, `hf_fastnorm.ops`, `hf_fastnorm.serving` and `hf_fastnorm.compile`.
"""

from . import at_start, ops, serving  # noqa: F401  (at_start must come before anything that imports torch)
from .patching.model import patch_model, unpatch_model
from .patching.report import report
from .patching.verify import compare, verify

__version__ = "0.2.0"

__all__ = ["compare", "ops", "patch_model", "report", "serving", "unpatch_model", "verify"]
