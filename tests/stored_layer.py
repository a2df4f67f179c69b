"""The class inside tests/stored/patched_model_format_1.pkl. The pickle needs it under this name."""

from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm1 = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm1(x + self.linear(x))
