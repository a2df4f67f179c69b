"""Cross-entropy and log-probabilities of tokens, without a tensor of all the log-probabilities (docs/training.md)."""

from .functions import cross_entropy, require_plain, token_log_probs
from .tally import LossTally

__all__ = ["LossTally", "cross_entropy", "require_plain", "token_log_probs"]
