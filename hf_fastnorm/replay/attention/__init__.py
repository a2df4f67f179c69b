"""Attention in buckets: torch's own kernel on padded keys, so that one plan and one graph serve many lengths."""
