"""Calls a `forward` from what seems to be the line at which torch calls it.

A `forward` that warns its caller then names the same module and line as in stock, so filters still match.
"""

from __future__ import annotations

import linecache
from types import FunctionType
from typing import Any

from ._compat import CALL_IMPL


def _call(forward: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(module, *args, **kwargs)


_code = CALL_IMPL.__code__
_lines = enumerate(linecache.getlines(_code.co_filename)[_code.co_firstlineno :], _code.co_firstlineno)
_before = next((number for number, text in _lines if "forward_call(" in text), _code.co_firstlineno)
call_as_torch_does = FunctionType(
    _call.__code__.replace(co_filename=_code.co_filename, co_name=_code.co_name, co_firstlineno=_before),
    CALL_IMPL.__globals__,
)
