"""What `HF_FASTNORM_DEBUG=1` prints."""

from __future__ import annotations

import os
import sys
import traceback


def is_debugging() -> bool:
    return os.environ.get("HF_FASTNORM_DEBUG", "0") not in ("", "0")


def debug(heading: str, *details: object) -> None:
    """Prints to stderr, if that was asked for. An exception among the details is shown with its traceback."""
    if is_debugging():
        texts = ["".join(traceback.format_exception(it)) if isinstance(it, BaseException) else it for it in details]
        print(f"hf_fastnorm: {heading}", *texts, sep="\n", file=sys.stderr)
