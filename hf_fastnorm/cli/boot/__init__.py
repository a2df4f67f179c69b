"""What every Python process under `hf-fastnorm run` loads at its start. The folder is first on PYTHONPATH.

sitecustomize.py imports it as a package of its own, apart from hf_fastnorm. It imports neither torch nor
Transformers: the program may have settings to make first.
"""
