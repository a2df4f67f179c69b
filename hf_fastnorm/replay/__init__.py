"""Records a repeated layer's call, and plays it without the layer's Python (docs/architecture.md, Replay)."""
