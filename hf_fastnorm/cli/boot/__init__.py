"""The folder that `hf-fastnorm run` puts first on its program's path, for the sake of sitecustomize.py."""
