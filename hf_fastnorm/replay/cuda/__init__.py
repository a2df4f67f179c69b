"""Captures calls as CUDA graphs. `pool.Pool.capture` is the way in."""
