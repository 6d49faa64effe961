"""The losses. Each is a sum over the batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

MASKED = -1e4  # a logit whose probability is zero


def sampled_softmax(scores: Tensor, correction: Tensor, targets: Tensor, emphasis: Tensor) -> Tensor:
    """Softmax over sampled candidates that estimates the one over all items.

    `scores` is [batch, candidates], and `targets` [batch] are columns of it. `correction` [candidates] holds -logQ,
    where Q is a candidate's chance to be sampled; it applies to the target too. `emphasis` [batch] weights each sample.
    """
    return (cross_entropy(scores.float() + correction, targets, reduction="none") * emphasis).sum()


def logistic_loss(logits: Tensor, exposure: Tensor, positives: Tensor) -> Tensor:
    """Logistic loss, in a form that is linear in its labels, so that a late watch is a row with no impression."""
    return (exposure * softplus(logits) - positives * logits).sum()


def watch_time_loss(logits: Tensor, negatives: Tensor, seconds: Tensor) -> Tensor:
    """Logistic regression with positives weighted by watch time. It is least at e^z = sum(seconds) / sum(negatives).

    Covington et al. take the unwatched impressions as negatives, which gives E[T] / (1 - p) at a watch rate of p.
    With each watch as one negative it gives E[T] / p exactly, and the ranker multiplies that by its own p.
    """
    return torch.sum(seconds * softplus(-logits) + negatives * softplus(logits))
