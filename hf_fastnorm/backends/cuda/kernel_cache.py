"""Compiled kernels on disk. A cache that cannot be read or written costs time, never correctness."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...errors import ignoring, raise_if_foreign, warn_once

DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("HF_FASTNORM_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("hf_fastnorm")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    with ignoring(OSError):
        stored = path.read_bytes()
        if stored[:DIGEST_BYTES] == hashlib.sha256(stored[DIGEST_BYTES:]).digest():
            return stored[DIGEST_BYTES:]

    binary = build()
    try:
        _write_whole(path, hashlib.sha256(binary).digest() + binary)
    except OSError as error:
        raise_if_foreign(error)
        warn_once(
            "cache", f"kernels will be compiled again next time: {error}. Set HF_FASTNORM_CACHE to a writable folder."
        )
    return binary


def _write_whole(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
