// The choices of a Recipe (recipe.py), as both the CUDA and the CPU kernels name them.
#pragma once

enum class Kind { rms, centered, layer, torch_rms, none };
enum class Add { rounded, scaled_input, scaled_residual };
enum class Gating { none, before, after };
enum class Activation { silu, sigmoid };
