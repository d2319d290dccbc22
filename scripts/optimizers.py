"""The default optimizer and learning rate scheduler."""

from collections import defaultdict
from collections.abc import Iterable

import torch

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class ConvolutionMuon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for 5-D convolution kernels, which `torch.optim.Muon` rejects, and Adam for the rest.

    A kernel's update is its orthogonalized momentum, scaled to the magnitude of an Adam step so that both use `lr`.
    `weight_decay` is decoupled and applies to the kernels only.
    """

    def __init__(self, params: Iterable[torch.Tensor], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each parameter that has a gradient."""
        # Tensors are updated in batches: on a GPU, a kernel launch per tensor would take longer than the network.
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not (state := self.state[parameter]):  # checkpoints store these keys
                    state.update(steps=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
                state["steps"] += 1
                parameters_by_shape[parameter.shape if parameter.ndim == 5 else None].append(parameter)
            for kernel_shape, parameters in parameters_by_shape.items():
                gradients = [parameter.grad for parameter in parameters]
                states = [self.state[parameter] for parameter in parameters]
                means = [state["mean"] for state in states]
                torch._foreach_lerp_(means, gradients, 1 - group["momentum"])
                if kernel_shape:
                    torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                    momenta = torch.stack(torch._foreach_lerp(gradients, means, group["momentum"]))
                    updates = _orthogonalize_matrices(momenta.flatten(2)).view(momenta.shape).unbind()
                else:
                    updates = torch._foreach_div(means, _update_adam_denominators(states, gradients))
                torch._foreach_sub_(parameters, updates, alpha=group["lr"])


def create_warmup_linear_scheduler(
    optimizer: torch.optim.Optimizer, steps: int, warmup_fraction: float
) -> torch.optim.lr_scheduler.LambdaLR:
    """Return a linear warm-up over `warmup_fraction` of `steps`, then a linear decay to 1% of the learning rate."""
    warmup_steps = max(warmup_fraction * steps, 1)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_steps, max(1 - step / steps, 0.01))
    )


def _update_adam_denominators(states: list[dict], gradients: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Update the mean squared gradient in each of `states`, and return its bias-corrected root."""
    squares = [state["square"] for state in states]
    torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 0.01)
    corrected_squares = torch._foreach_div(squares, [1 - 0.99 ** state["steps"] for state in states])
    return torch._foreach_add(torch._foreach_sqrt(corrected_squares), 1e-8)


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Orthogonalize (N, rows, columns) `matrices` by Newton-Schulz iteration, to the magnitude of an Adam step."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(matrices, matrices.mT)
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices * (0.2 * max(matrices.shape[1:]) ** 0.5)
