"""The losses. Each is a sum over the batch."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

HIDDEN = -1e4  # a score that has no chance
_FAINTEST = -50  # Below this, e^x is slow, and so are products with it.
_SCORES_AT_ONCE = 2**17  # They stay in the processor's cache.


def sampled_softmax(scores: Tensor, correction: Tensor, targets: Tensor, emphasis: Tensor) -> Tensor:
    """Softmax over sampled candidates that estimates the one over all items. It overwrites `scores`.

    `correction` holds -logQ, for each candidate's chance to be among them. The target is corrected like the others.
    """
    return cast(Tensor, _Softmax.apply(scores, correction, targets, emphasis))


class _Softmax(torch.autograd.Function):
    """`cross_entropy`, with its gradient taken in the same pass over the scores: the chances, less 1 at the target."""

    @staticmethod
    def forward(context: Any, scores: Tensor, correction: Tensor, targets: Tensor, emphasis: Tensor) -> Tensor:
        rows = max(_SCORES_AT_ONCE // scores.shape[1], 1) if scores.is_cpu else len(scores)
        context.gradient, log_chances = scores.detach(), []
        for block, target, weight in zip(*(x.split(rows) for x in (context.gradient, targets, emphasis)), strict=True):
            logs = block.float().add_(correction).log_softmax(dim=1)
            log_chances.append(logs.gather(1, target[:, None]))
            chances = logs.clamp_(min=_FAINTEST).exp_()
            block.copy_(chances.scatter_(1, target[:, None], log_chances[-1].expm1()).mul_(weight[:, None]))
        return -torch.cat(log_chances).squeeze(1) @ emphasis

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return context.gradient if outer[0] == 1 else context.gradient * outer[0], None, None, None


def watch_loss(logits: Tensor, exposure: Tensor, watched: Tensor) -> Tensor:
    """Logistic loss, written so that it is linear in its labels: a late watch is a row with no exposure."""
    return (exposure * softplus(logits) - watched * logits).sum()


def watch_time_loss(logits: Tensor, negatives: Tensor, seconds: Tensor) -> Tensor:
    """Logistic regression with positives weighted by watch time. It is least at e^z = sum(seconds) / sum(negatives).

    Covington et al. take the unwatched impressions as negatives, which gives E[T] / (1 - p) at a watch rate of p.
    With each watch as one negative it gives E[T] / p exactly, and the ranker multiplies that by its own p.
    """
    return torch.sum(seconds * softplus(-logits) + negatives * softplus(logits))
