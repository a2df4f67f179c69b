"""Brings the reports of all processes together in one file, to which each adds its own when it ends.

With `--json` that is the user's file, so a process may outlive the main one. Otherwise it is a temporary file, which
the main process prints and removes.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

FORMAT = 1
_GRACE = 2  # seconds for children that are still running. A server may tell them to stop and not wait.
# Bytes of the file that serve as locks. A process holds the second, shared, while it has a report still to come.
_WRITING, _PENDING = 0, 1
_NOTHING_PATCHED = (
    "hf_fastnorm: no report: nothing was patched, or the process that had the model was killed. A model that does not "
    "come from Transformers' from_pretrained or from_config needs patch_model."
)

Models = list[dict[str, Any]]


class SharedReports:
    def __init__(self, shared_file: str, json_file: str | None) -> None:
        self._path, self._json_file, self._is_temporary = shared_file, json_file, shared_file != json_file
        self._held: int | None = None  # a descriptor that stays open for its lock

    def announce(self, line: str) -> None:
        """Says that a model was patched, and makes the main process expect this one's report."""
        _say(line)
        with suppress(OSError):
            self._held = self._open() if self._held is None else self._held
            _lock(self._held, _PENDING, "LOCK_SH")

    def hand_in(self, models: Models, is_main: bool) -> None:
        is_complete, must_print = True, is_main and not self._json_file
        try:
            with open(self._open(), "r+", encoding="utf-8") as file:  # closing it frees all of this process's locks
                is_complete = not is_main or _wait_for_others(file)
                models = _add(file, models, is_last=is_main and self._is_temporary)
            if is_main and self._is_temporary:
                os.remove(self._path)
                if self._json_file:  # a pipe or the like, which cannot be read back
                    with open(self._json_file, "w", encoding="utf-8") as file:
                        file.write(_document(models))
        except (OSError, ValueError, KeyError) as error:  # of a temporary file: the main process has ended already
            if self._json_file:
                _say(f"hf_fastnorm: the report could not be added to {self._json_file}: {error}")
            must_print = True
        if must_print:
            _print(models)
        if is_complete and not models:
            _say(_NOTHING_PATCHED)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | (0 if self._is_temporary else os.O_CREAT), 0o666)


def _lock(descriptor: int, byte: int, *flags: str) -> bool:
    """False if another process holds it. Windows and some network file systems go without locks."""
    try:
        import fcntl

        fcntl.lockf(descriptor, sum(getattr(fcntl, flag) for flag in flags), 1, byte)
    except (ImportError, OSError) as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def _wait_for_others(file: TextIO) -> bool:
    deadline = time.monotonic() + _GRACE
    while not _lock(file.fileno(), _PENDING, "LOCK_EX", "LOCK_NB"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _add(file: TextIO, models: Models, is_last: bool) -> Models:
    """Gives all that the file then holds. The last process leaves it invalid, for one that waits for the lock."""
    _lock(file.fileno(), _WRITING, "LOCK_EX")
    models = [*(json.loads(text)["models"] if (text := file.read()) else []), *models]
    file.seek(0)
    file.write("closed" if is_last else _document(models))
    file.truncate()
    return models


def _document(models: Models) -> str:
    return json.dumps({"format": FORMAT, "models": models}, indent=1)


def _print(models: Models) -> None:
    """Processes that have the same report, as ranks mostly do, share one."""
    processes: dict[tuple[str, str], list[str]] = {}
    for model in models:
        processes.setdefault((model["name"], model["text"]), []).append(str(model["pid"]))
    for (name, text), pids in processes.items():
        _say(f"\n{name} (pid {', '.join(dict.fromkeys(pids))})\n{text}")


def _say(text: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    with suppress(OSError, ValueError):  # the program may have closed it
        if sys.__stderr__ is not None:
            sys.__stderr__.write(text + "\n")
            sys.__stderr__.flush()
