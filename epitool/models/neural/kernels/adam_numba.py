"""The Adam update for Numba kernels, with moments in float32 or bfloat16."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from epitool.genome import Array
from epitool.runtime.jit import kernel
from epitool.runtime.simd import compute_sqrt, load_floats, store, store_floats

type AdamState = tuple[Array, Array, Array]  # weights, first moments, second moments

_LANES = 32
# One step changes the second moment by less than bfloat16's resolution, so rounding to nearest
# would freeze it. Dithering with multiples of 2**16 / golden ratio makes the rounding unbiased.
_DITHER_STRIDE = 40503


class AdamStep(NamedTuple):
    """The scalar coefficients of one step."""

    weight_decay: np.float32
    one_minus_beta1: np.float32
    beta2: np.float32
    one_minus_beta2: np.float32
    step_size: np.float32
    bias_correction: np.float32  # of the square root of the second moment
    epsilon: np.float32
    dither: np.uint32


def make_adam_step(param_group: Mapping[str, Any], step_number: int) -> AdamStep:
    """Compute the coefficients for `step_number`, which starts at 1."""
    beta1, beta2 = param_group["betas"]
    return AdamStep(
        weight_decay=np.float32(param_group["weight_decay"]),
        one_minus_beta1=np.float32(1 - beta1),
        beta2=np.float32(beta2),
        one_minus_beta2=np.float32(1 - beta2),
        step_size=np.float32(param_group["lr"] / (1 - beta1**step_number)),
        bias_correction=np.float32(1 / math.sqrt(1 - beta2**step_number)),
        epsilon=np.float32(param_group["eps"]),
        dither=np.uint32(step_number * _DITHER_STRIDE % 2**16),
    )


@kernel
def update_vector(gradient: Any, state: AdamState, offset: int, step: AdamStep) -> Any:
    """Apply torch.optim.Adam's update to the SIMD vector at `offset`, and return its weights."""
    weights, exp_avgs, exp_avg_sqs = state
    weight = load_floats(weights, offset, gradient)
    exp_avg = load_floats(exp_avgs, offset, gradient)
    exp_avg_sq = load_floats(exp_avg_sqs, offset, gradient)
    total_gradient = gradient + step.weight_decay * weight
    exp_avg = exp_avg + step.one_minus_beta1 * (total_gradient - exp_avg)
    exp_avg_sq = step.beta2 * exp_avg_sq + step.one_minus_beta2 * total_gradient * total_gradient
    weight = weight - step.step_size * (
        exp_avg / (compute_sqrt(exp_avg_sq) * step.bias_correction + step.epsilon)
    )
    store(weights, offset, weight)
    store_floats(exp_avgs, offset, exp_avg, step.dither)
    store_floats(exp_avg_sqs, offset, exp_avg_sq, step.dither)
    return weight


@kernel
def update_array(gradient: Array, state: AdamState, weight_copy: Array, step: AdamStep) -> None:
    """Update all of `state`, and write the new weights to `weight_copy` unless it is empty."""
    vectorized_size = gradient.size - gradient.size % _LANES
    for offset in range(0, vectorized_size, _LANES):
        weights = update_vector(load_floats(gradient, offset, _LANES), state, offset, step)
        if weight_copy.size:
            store_floats(weight_copy, offset, weights, None)
    for offset in range(vectorized_size, gradient.size):
        weight = update_vector(load_floats(gradient, offset, 1), state, offset, step)
        if weight_copy.size:
            store_floats(weight_copy, offset, weight, None)
