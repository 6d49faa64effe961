"""The two losses. Each is a sum over the batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus


def sampled_softmax(scores: Tensor, correction: Tensor, targets: Tensor, emphasis: Tensor) -> Tensor:
    """Softmax over sampled candidates that estimates the one over all items.

    `correction` is each candidate's log importance weight: the log of the times it was drawn, less logQ. A target is
    one of the draws and gets the same correction. Leaving out its repeats would overrate the hottest items.
    """
    return (cross_entropy(scores + correction, targets, reduction="none") * emphasis).sum()


def watch_loss(logits: Tensor, exposure: Tensor, watched: Tensor) -> Tensor:
    """Logistic loss, written so that it is linear in its labels: a late watch is a row with no exposure."""
    return (exposure * softplus(logits) - watched * logits).sum()


def watch_time_loss(logits: Tensor, exposure: Tensor, seconds: Tensor) -> Tensor:
    """Logistic regression with positives weighted by watch time. It is least at e^z = sum(seconds) / sum(exposure).

    With every impression as exposure that is the expected watch time. Covington et al. count only unwatched
    ones, which gives E[T] / (1 - p) at a watch rate of p.
    """
    return torch.sum(seconds * softplus(-logits) + exposure * softplus(logits))
