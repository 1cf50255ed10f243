"""The wide dense layer on a GPU.

Each tile of the weight gradient goes from the tensor cores directly into the Adam update.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epitool.models.neural.kernels.dense import FusedDense

ADAM_CONFIG = {
    "BLOCK_ROWS": 64,
    "BLOCK_UNITS": 32,
    "BLOCK_BATCH": 64,
    "num_warps": 4,
    "num_stages": 2,
}


@triton.jit
def adam_kernel(
    input: tl.tensor,
    grad_output: tl.tensor,
    weights: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    weight_copy: tl.tensor,
    step_number: tl.tensor,
    batch_size: int,
    learning_rate: float,
    weight_decay: float,
    one_minus_beta1: float,
    one_minus_beta2: float,
    log_beta1: float,
    log_beta2: float,
    epsilon: float,
    UNIT_COUNT: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
) -> None:
    """Apply torch.optim.Adam's update to (rows, units) weights, with input.T @ grad_output."""
    unit_tiles = tl.cdiv(UNIT_COUNT, BLOCK_UNITS)
    row = tl.program_id(0) // unit_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    unit = tl.program_id(0) % unit_tiles * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)
    offsets = row.to(tl.int64)[:, None] * UNIT_COUNT + unit[None, :]
    mask = (row < ROW_COUNT)[:, None] & (unit < UNIT_COUNT)[None, :]
    weight = tl.load(weights + offsets, mask)
    exp_avg = tl.load(exp_avgs + offsets, mask)
    exp_avg_sq = tl.load(exp_avg_sqs + offsets, mask)
    gradient = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
    for start in range(0, batch_size, BLOCK_BATCH):
        pair = start + tl.arange(0, BLOCK_BATCH).to(tl.int64)
        input_tile = tl.load(
            input + pair[None, :] * ROW_COUNT + row[:, None],
            (pair < batch_size) & (row < ROW_COUNT)[:, None],
            0.0,
        )
        grad_tile = tl.load(
            grad_output + pair[:, None] * UNIT_COUNT + unit[None, :],
            (pair < batch_size)[:, None] & (unit < UNIT_COUNT),
            0.0,
        )
        gradient = tl.dot(input_tile, grad_tile, gradient, input_precision="ieee")
    step = tl.load(step_number)
    gradient += weight_decay * weight
    exp_avg += one_minus_beta1 * (gradient - exp_avg)
    exp_avg_sq += one_minus_beta2 * (gradient * gradient - exp_avg_sq)
    step_size = learning_rate / (1 - tl.exp(step * log_beta1))
    bias_correction = tl.rsqrt(1 - tl.exp(step * log_beta2))
    weight -= step_size * exp_avg / (tl.sqrt(exp_avg_sq) * bias_correction + epsilon)
    tl.store(weights + offsets, weight, mask)
    tl.store(exp_avgs + offsets, exp_avg, mask)
    tl.store(exp_avg_sqs + offsets, exp_avg_sq, mask)
    if weight_copy.dtype.element_ty != tl.float32:
        tl.store(weight_copy + offsets, weight.to(weight_copy.dtype.element_ty), mask)


class TritonDense(FusedDense):
    def run_forward(self, inputs: Sequence[Tensor], weight_rows: Sequence[slice]) -> Tensor:
        # Batch norm subtracts a mean that is large relative to the standard deviation, so a 16-bit
        # output would lose too much precision.
        options: dict[str, Any] = (
            {} if self.dtype == torch.float32 else {"out_dtype": torch.float32}
        )
        products = [
            torch.mm(input, self.compute_weight[rows], **options)
            for input, rows in zip(inputs, weight_rows)
        ]
        return sum(products[1:], products[0])

    def run_backward(
        self,
        inputs: Sequence[Tensor],
        weight_rows: Sequence[slice],
        grad_output: Tensor,
        needs_grad: Sequence[bool],
    ) -> list[Tensor | None]:
        grad_inputs = [
            grad_output @ self.compute_weight[rows].T if is_needed else None
            for rows, is_needed in zip(weight_rows, needs_grad)
        ]
        batch_size, unit_count = grad_output.shape
        unit_tiles = triton.cdiv(unit_count, ADAM_CONFIG["BLOCK_UNITS"])
        group = self.param_group
        beta1, beta2 = group["betas"]
        betas = 1 - beta1, 1 - beta2, math.log(beta1), math.log(beta2)
        constants = float(group["lr"]), float(group["weight_decay"]), *betas, group["eps"]
        for input, rows in zip(inputs, weight_rows):
            row_tiles = triton.cdiv(input.shape[1], ADAM_CONFIG["BLOCK_ROWS"])
            adam_kernel[(row_tiles * unit_tiles,)](
                input.contiguous(),
                grad_output,
                *(tensor[rows] for tensor in (*self.get_adam_tensors(), self.compute_weight)),
                self.state["step"],
                batch_size,
                *constants,
                unit_count,
                input.shape[1],
                enable_fp_fusion=True,
                **ADAM_CONFIG,
            )
        return grad_inputs
