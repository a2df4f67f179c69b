"""Direct calls: how `ops` and `serving` run a recipe, eagerly and in a compiled graph."""

from .operators import compute, write
from .request import Request
from .site import calls

__all__ = ["Request", "calls", "compute", "write"]
