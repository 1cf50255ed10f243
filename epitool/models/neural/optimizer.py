"""PyTorch's fused Adam, without `torch.optim.Optimizer`, whose imports take seconds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Adam:
    """`param_groups` and `state` have the layout and the defaults of `torch.optim.Adam`."""

    # This makes GradScaler set `grad_scale` and `found_inf` instead of synchronizing with the GPU.
    _step_supports_amp_scaling = True

    def __init__(self, groups: Sequence[tuple[float, list[Tensor]]], learning_rate: float) -> None:
        """Create one parameter group for each (weight decay, parameters) item of `groups`."""
        defaults = {"lr": learning_rate, "betas": (0.9, 0.999), "eps": 1e-8}
        self.param_groups: list[dict[str, Any]] = [
            {"params": parameters, "weight_decay": decay, **defaults}
            for decay, parameters in groups
        ]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _get_state(self, parameter: Tensor) -> Mapping[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros(())
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self._get_state(parameter) for parameter in parameters]
            steps, exp_avgs, exp_avg_sqs = ([state[key] for state in states] for key in STATE_KEYS)
            beta1, beta2 = group["betas"]
            adam(
                parameters,
                [parameter.grad for parameter in parameters],
                exp_avgs,
                exp_avg_sqs,
                [],
                steps,
                fused=True,
                grad_scale=getattr(self, "grad_scale", None),
                found_inf=getattr(self, "found_inf", None),
                amsgrad=False,
                beta1=beta1,
                beta2=beta2,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )
