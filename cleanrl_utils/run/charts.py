"""What the scripts log of an update. None of it has a part in the gradient."""

import torch
from torch import Tensor


@torch.no_grad()
def loss_metrics(
    policy_loss: Tensor, value_loss: Tensor, entropy: Tensor, log_ratio: Tensor, clip_coef: Tensor | float
) -> dict[str, Tensor]:
    ratio = log_ratio.exp()
    return {
        "losses/policy_loss": policy_loss.mean(),
        "losses/value_loss": value_loss.mean(),
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": ((ratio - 1).abs() > clip_coef).float().mean(),
    }


def advantage_metrics(advantages: Tensor, returns: Tensor) -> dict[str, Tensor]:
    squares = (advantages - advantages.mean()).square()
    return {
        "losses/explained_variance": 1 - squares.mean() / returns.var(correction=0),
        "charts/top_advantage_share": (squares.max() / squares.sum()).nan_to_num(),
    }


def mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([row[tag] for row in history]).mean() for tag in history[0]}
