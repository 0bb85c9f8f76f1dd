"""Fitting a linear layer to fixed features: logistic regression for labels, and ridge regression for numbers.

The layer's scale (its inverse temperature) is then fitted to cross-validated scores, since a few rows in many
dimensions can always be told apart, and say nothing of how sure the layer should be.

Both problems are convex and nothing is chosen from a grid, so the result varies smoothly with the features.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_FOLDS, _FEWEST_ROWS, _ITERATIONS = 3, 6, 100
# Without label smoothing, labels that are easy to tell apart would leave no gradient to train with.
_SMOOTHING = 0.02
_LOG2_SCALES, _BISECTIONS = (-8.0, 3.0), 24


class Linear(NamedTuple):
    weight: Tensor  # [outputs, width]
    bias: Tensor  # [outputs]


class _Problem(NamedTuple):
    loss: Callable[..., Tensor]  # of scores and targets; its gradient is `predict(scores) - targets`
    predict: Callable[[Tensor], Tensor]
    link: Callable[[Tensor], Tensor]  # the inverse of `predict`
    penalty: float  # on the squared weights, for features whose variances add up to 1


_SOFTMAX = _Problem(functional.cross_entropy, partial(torch.softmax, dim=1), torch.log, 0.1)
_SIGMOID = _Problem(functional.binary_cross_entropy_with_logits, torch.sigmoid, torch.logit, 0.1)
_SQUARES = _Problem(lambda *pair, **how: functional.mse_loss(*pair, **how) / 2, torch.clone, torch.clone, 1)


def fit_linear(kind: str, features: Tensor, targets: Tensor) -> Linear | None:
    """Fit a head of this kind, or return None if the features are too few, all alike or not finite.

    `features` is [rows, width], in random order. `targets` is [rows, outputs], with 1 for each true label.
    """
    features, targets = features.double(), targets.double()
    if len(features) < _FEWEST_ROWS or not features.isfinite().all() or (features == features[0]).all():
        return None
    # Decoders have a few dimensions with huge values, so each is measured against its own variance too.
    centre, variance = features.mean(0), features.var(0)
    spread = (variance + variance[variance > 0].median()).sqrt()
    spread *= (variance / spread.square()).sum().sqrt()
    features = functional.pad((features - centre) / spread, (0, 1), value=1)  # the last one gives the bias

    if problem := {"classification": _SOFTMAX, "multi_label": _SIGMOID}.get(kind):
        shares = (targets.sum(0) + 0.5) / (len(targets) + 1)
        shares /= shares.sum() if problem is _SOFTMAX else 1
        weight = _calibrated(problem, features, targets, shares, targets.lerp(shares, _SMOOTHING))
        offset = problem.link(shares)
    else:
        offset = targets.mean(0)
        size = float((targets - offset).abs().max()) or 1
        targets = (targets - offset) / size
        weight = size * _calibrated(_SQUARES, features, targets, torch.zeros_like(offset), targets)
    weight, bias = weight[:, :-1] / spread, weight[:, -1] + offset
    fitted = Linear(weight.float(), (bias - weight @ centre).float())
    return fitted if all(part.isfinite().all() for part in fitted) else None


def _calibrated(
    problem: _Problem, features: Tensor, targets: Tensor, usual: Tensor, smoothed: Tensor
) -> Tensor:
    """Return the weights whose scores are to be added to those that predict the `usual` targets."""
    offset, folds = problem.link(usual), torch.arange(len(features)) * _FOLDS // len(features)
    scores = torch.cat(
        [
            features[held] @ _solve(problem, features[~held], targets[~held], offset).T
            for held in (folds == fold for fold in range(_FOLDS))
        ]
    )
    low, high = _LOG2_SCALES
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        slope = ((problem.predict(2**middle * scores + offset) - smoothed) * scores).sum()
        low, high = (low, middle) if slope >= 0 else (middle, high)
    return _solve(problem, features, targets, offset).mul(2**high)


@torch.enable_grad()
def _solve(problem: _Problem, features: Tensor, targets: Tensor, offset: Tensor) -> Tensor:
    weight = features.new_zeros(targets.shape[1], features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        loss = problem.loss(functional.linear(features, weight, offset), targets, reduction="sum")
        (total := (loss + problem.penalty * weight.square().sum() / 2) / len(features)).backward()
        return total.detach()

    optimizer.step(penalised_loss)
    return weight.detach()
