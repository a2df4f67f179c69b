"""The kernels, and all that decides whether and how a call runs on one. `plan.py` is the way in."""
