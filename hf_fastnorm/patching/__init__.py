"""Finds the norms in a model and moves them onto the kernels. All that knows of Transformers and accelerate."""
