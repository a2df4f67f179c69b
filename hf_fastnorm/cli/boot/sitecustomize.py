"""Python runs this at the start of a program under `hf-fastnorm run`, and of each process that the program starts.

Such a process may be any other Python, which must run as it did. So the syntax here suits the oldest.
"""

import os
import sys

if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]
    if os.environ.get("HF_FASTNORM_PYTHON") == repr((sys.prefix, sys.hexversion)) and "HF_FASTNORM_RUN" in os.environ:
        _package = sys.modules["hf_fastnorm_boot"] = type(sys)("hf_fastnorm_boot")
        _package.__path__ = [_folder]
        __import__("hf_fastnorm_boot.process").process.start()

    # The installation may have a file of this name too.
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this)
