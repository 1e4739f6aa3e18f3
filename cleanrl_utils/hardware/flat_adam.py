"""Adam over one long vector, for a compiled step.

`Adam.step` would split the graph in two, and its four tensors for each parameter cost more to pass than to update.
"""

import torch
from torch import Tensor


class _Group:
    def __init__(self, group: dict, state: dict) -> None:
        if group["amsgrad"] or group["maximize"]:
            raise ValueError("Adam is compiled only without amsgrad and maximize")
        self.params = [param for param in group["params"] if state.get(param)]
        # torch's fused Adam needs a weight's moments in the weight's own memory order, such as channels last.
        self.orders = [list(param.dim_order()) for param in self.params]
        states = [state[param] for param in self.params]
        self.mean = self.joined([each["exp_avg"] for each in states])
        self.square = self.joined([each["exp_avg_sq"] for each in states])
        self.steps = torch.stack([each["step"] for each in states])
        for each, mean, square, step in zip(states, self.parts(self.mean), self.parts(self.square), self.steps):
            each.update(exp_avg=mean, exp_avg_sq=square, step=step)  # views, so checkpoints and `Adam.step` see them
        self.rate = self.mean.new_zeros(())  # a tensor, so that annealing does not compile again
        self.betas, self.eps = group["betas"], group["eps"]
        self.decay, self.is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]

    def joined(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.permute(order).flatten() for tensor, order in zip(tensors, self.orders)])

    def parts(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([param.numel() for param in self.params])
        return [
            piece.view([param.shape[axis] for axis in order]).permute([order.index(i) for i in range(len(order))])
            for piece, param, order in zip(pieces, self.params, self.orders)
        ]

    def step(self) -> None:
        """Algorithm 1 of Kingma and Ba 2015, with the weight decay of torch's Adam or AdamW."""
        beta1, beta2 = self.betas
        grad = self.joined([param.grad for param in self.params])
        if self.decay and not self.is_decoupled:
            grad = grad + self.decay * self.joined(self.params)
        count = self.steps.add_(1)[0]
        # The compiler would work a power out again for every few weights. The result of a long reduction it keeps.
        bias1, bias2 = ((1 - beta**count).expand(16).amax() for beta in self.betas)
        self.mean.lerp_(grad, 1 - beta1)
        self.square.lerp_(grad.square(), 1 - beta2)
        change = self.rate / bias1 * self.mean / ((self.square / bias2).sqrt() + self.eps)
        for param, part in zip(self.params, self.parts(change)):
            if self.decay and self.is_decoupled:
                param.mul_(1 - self.rate * self.decay)
            param.sub_(part)


class FlatAdam:
    """Stands in for an Adam optimiser that has made a step, and works on its state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            raise TypeError("only Adam and AdamW are compiled")
        self.groups = [_Group(group, optimizer.state) for group in optimizer.param_groups]
        self._rates: list[float] = []

    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in (group.mean, group.square, group.steps, group.rate)]

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Take its present step sizes."""
        if (rates := [group["lr"] for group in optimizer.param_groups]) != self._rates:
            for group, rate in zip(self.groups, rates):
                group.rate.fill_(rate)
            self._rates = rates

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.groups:
            for param in group.params:
                param.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.groups:
            group.step()
        self.zero_grad()
