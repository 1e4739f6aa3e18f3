"""Adam over one long vector, for a compiled step.

`Adam.step` would split the graph in two, and its four tensors for each parameter cost more to pass than to update.
"""

from collections import defaultdict

import torch
from torch import Tensor


class _Vector:
    """Some parameters of one group, with their moments end to end."""

    def __init__(self, params: list[Tensor], group: dict, state: dict) -> None:
        if group["amsgrad"] or group["maximize"]:
            raise ValueError("Adam is compiled only without amsgrad and maximize")
        self.params, self.group = params, group
        # torch's fused Adam needs a weight's moments in the weight's own memory order, such as channels last.
        self.orders = [list(param.dim_order()) for param in params]
        states = [state[param] for param in params]
        self.mean = self.joined([each.get("exp_avg") for each in states])
        self.square = self.joined([each.get("exp_avg_sq") for each in states])
        zero = self.mean.new_zeros((), dtype=torch.float32)
        self.steps = torch.stack([each.get("step", zero).to(zero) for each in states])
        for each, mean, square, step in zip(states, self.parts(self.mean), self.parts(self.square), self.steps):
            each.update(exp_avg=mean, exp_avg_sq=square, step=step)  # views, so checkpoints and `Adam.step` see them
        self.rate = self.mean.new_zeros(())  # a tensor, so that annealing does not compile again

    def joined(self, tensors: list[Tensor | None]) -> Tensor:
        """None stands for zeros."""
        filled = [torch.zeros_like(param) if each is None else each for each, param in zip(tensors, self.params)]
        return torch.cat([tensor.permute(order).flatten() for tensor, order in zip(filled, self.orders)])

    def parts(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([param.numel() for param in self.params])
        return [
            piece.view([param.shape[axis] for axis in order]).permute([order.index(i) for i in range(len(order))])
            for piece, param, order in zip(pieces, self.params, self.orders)
        ]

    def step(self) -> None:
        """Algorithm 1 of Kingma and Ba 2015, with the weight decay of torch's Adam or AdamW.

        As there, a parameter without a gradient stays as it is, and so do its moments and its count of steps.
        """
        has_grad = [param.grad is not None for param in self.params]
        if not any(has_grad):
            return
        betas, decay = self.group["betas"], self.group["weight_decay"]
        grad = self.joined([param.grad for param in self.params])
        if decay and not self.group["decoupled_weight_decay"]:
            grad = grad + decay * self.joined([*self.params])
        if all(has_grad):
            self.steps.add_(1)
            moves: Tensor | float = 1.0
        else:
            self.steps.add_(self.steps.new_tensor(has_grad))
            moves = self.joined([torch.full_like(param, has) for param, has in zip(self.params, has_grad)])
        self.mean.lerp_(grad, moves * (1 - betas[0]))
        self.square.lerp_(grad.square(), moves * (1 - betas[1]))
        # The compiler would work a power out again for every few weights. The result of a long reduction it keeps.
        bias1, bias2 = ((1 - beta**self.steps).expand(16, -1).amax(0) for beta in betas)
        for index, (param, mean, square) in enumerate(zip(self.params, self.parts(self.mean), self.parts(self.square))):
            if has_grad[index]:
                if decay and self.group["decoupled_weight_decay"]:
                    param.mul_(1 - self.rate * decay)
                param.sub_(self.rate / bias1[index] * mean / ((square / bias2[index]).sqrt() + self.group["eps"]))


class FlatAdam:
    """Stands in for an Adam optimiser, and works on its state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            raise TypeError("only Adam and AdamW are compiled")
        self.vectors = []
        for group in optimizer.param_groups:
            alike = defaultdict(list)
            for param in group["params"]:  # those that have not learned yet go apart, and cost nothing until they do
                alike[param.dtype, bool(optimizer.state.get(param))].append(param)
            self.vectors += [_Vector(params, group, optimizer.state) for params in alike.values()]
        self._layout = _layout(optimizer)
        self._rates: list[float] = []

    def stands_for(self, optimizer: torch.optim.Optimizer) -> bool:
        """False once it has gained parameters, or has loaded another state."""
        return _layout(optimizer) == self._layout

    def tensors(self) -> list[Tensor]:
        return [tensor for each in self.vectors for tensor in (each.mean, each.square, each.steps, each.rate)]

    def take_rates(self) -> None:
        if (rates := [vector.group["lr"] for vector in self.vectors]) != self._rates:
            for vector, rate in zip(self.vectors, rates):
                vector.rate.fill_(rate)
            self._rates = rates

    def zero_grad(self, set_to_none: bool = True) -> None:
        for vector in self.vectors:
            for param in vector.params:
                param.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for vector in self.vectors:
            vector.step()
        self.zero_grad()


def _layout(optimizer: torch.optim.Optimizer) -> list[tuple[int, int]]:
    return [(id(group), len(group["params"])) for group in optimizer.param_groups]
