"""The base class of the engines for the wide dense layer.

The Adam update is fused into the backward pass, so the full weight gradient is never materialized.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from epitool.models.neural.kernels.buffers import allocate_tensor
from epitool.models.neural.optimizer import Adam


class FusedDense(ABC):
    """Multiplies by `weight` in `dtype` and, after `attach_optimizer`, updates `weight`."""

    def __init__(self, weight: torch.nn.Parameter, dtype: torch.dtype) -> None:
        self.weight = weight
        self.dtype = dtype
        weight.data = self._allocate_like_weight(weight.dtype).copy_(weight.data)
        self.compute_weight = self.make_compute_weight()

    def make_compute_weight(self) -> Tensor:
        """Return the tensor that the products read: `weight`, or a copy of it in `dtype`."""
        if self.dtype == self.weight.dtype:
            return self.weight.data
        return self._allocate_like_weight(self.dtype).copy_(self.weight.data)

    def _allocate_like_weight(self, dtype: torch.dtype) -> Tensor:
        return allocate_tensor(self.weight.shape, dtype, self.weight.device)

    @property
    def moments_dtype(self) -> torch.dtype:
        return torch.float32

    def attach_optimizer(self, optimizer: Adam) -> None:
        """Store the Adam state in `optimizer`, so that checkpoints are portable across engines."""
        for param_group in optimizer.param_groups:
            if any(parameter is self.weight for parameter in param_group["params"]):
                self.param_group = param_group
        self.state = optimizer.state[self.weight]
        zero = self.weight.new_zeros(())
        for key in ("exp_avg", "exp_avg_sq"):
            moments = self._allocate_like_weight(self.moments_dtype)
            self.state[key] = moments.copy_(self.state.get(key, zero))
        self.state.setdefault("step", zero)

    def get_adam_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight.data, self.state["exp_avg"], self.state["exp_avg_sq"]

    def __call__(self, inputs: Sequence[Tensor], first_row: int) -> Tensor:
        inputs = [tensor.to(self.dtype).contiguous() for tensor in inputs]
        return _FusedProduct.apply(self, first_row, self.weight, *inputs)

    @abstractmethod
    def run_forward(self, inputs: Sequence[Tensor], weight_rows: Sequence[slice]) -> Tensor:
        """Return the float32 sum of inputs[i] @ weight[weight_rows[i]]."""

    @abstractmethod
    def run_backward(
        self,
        inputs: Sequence[Tensor],
        weight_rows: Sequence[slice],
        grad_output: Tensor,
        needs_grad: Sequence[bool],
    ) -> list[Tensor | None]:
        """Apply Adam step number state["step"], and return the gradients of the inputs.

        The gradients use the weights before the update, and are None where `needs_grad` is false.
        """


class _FusedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: FusedDense, first_row: int, _: Tensor, *inputs: Tensor) -> Tensor:
        detached = [tensor.detach() for tensor in inputs]
        bounds = accumulate((tensor.shape[1] for tensor in detached), initial=first_row)
        weight_rows = [slice(start, stop) for start, stop in pairwise(bounds)]
        ctx.saved = engine, detached, weight_rows
        return engine.run_forward(detached, weight_rows)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        engine, inputs, weight_rows = ctx.saved
        engine.state["step"] += 1
        grad_output = grad_outputs[0].to(engine.dtype).contiguous()
        gradients = engine.run_backward(inputs, weight_rows, grad_output, ctx.needs_input_grad[3:])
        return None, None, None, *gradients
