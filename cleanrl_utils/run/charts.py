"""What the scripts log of an update. None of it has a part in the gradient."""

import torch
from torch import Tensor


@torch.no_grad()
def loss_metrics(
    policy_loss: Tensor, value_loss: Tensor, entropy: Tensor, log_ratio: Tensor, clip_coef: Tensor | float
) -> dict[str, Tensor]:
    change = log_ratio.expm1()  # the ratio, less 1
    samples = {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": -log_ratio,
        "losses/approx_kl": change - log_ratio,
        "losses/clipfrac": change.abs() > clip_coef,
    }
    return dict(zip(samples, torch.stack(torch.broadcast_tensors(*samples.values())).flatten(1).mean(1).unbind()))


def advantage_metrics(advantages: Tensor, returns: Tensor) -> dict[str, Tensor]:
    squares = (advantages - advantages.mean()).square()
    return {
        "losses/explained_variance": 1 - squares.mean() / returns.var(correction=0),
        "charts/top_advantage_share": (squares.max() / squares.sum()).nan_to_num(),
    }


def mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([row[tag] for row in history]).mean() for tag in history[0]}
