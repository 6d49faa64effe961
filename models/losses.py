"""The losses. Each is a sum over the batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

HIDDEN = -1e4  # a score that has no chance


def sampled_softmax(scores: Tensor, correction: Tensor, targets: Tensor, emphasis: Tensor) -> Tensor:
    """Softmax over sampled candidates that estimates the one over all items.

    `correction` holds -logQ, for each candidate's chance to be among them. The target is corrected like the others.
    """
    return (cross_entropy(scores.float() + correction, targets, reduction="none") * emphasis).sum()


def watch_loss(logits: Tensor, exposure: Tensor, watched: Tensor) -> Tensor:
    """Logistic loss, written so that it is linear in its labels: a late watch is a row with no exposure."""
    return (exposure * softplus(logits) - watched * logits).sum()


def watch_time_loss(logits: Tensor, negatives: Tensor, seconds: Tensor) -> Tensor:
    """Logistic regression with positives weighted by watch time. It is least at e^z = sum(seconds) / sum(negatives).

    Covington et al. take the unwatched impressions as negatives, which gives E[T] / (1 - p) at a watch rate of p.
    With each watch as one negative it gives E[T] / p exactly, and the ranker multiplies that by its own p.
    """
    return torch.sum(seconds * softplus(-logits) + negatives * softplus(logits))
