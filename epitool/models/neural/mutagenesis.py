"""Saturation mutagenesis: the change of a pair's logit for every substitution in its windows.

In the CNN a substitution changes `kernel_width` convolution outputs, so only a few pools. Those,
and their rows of the dense layer, are all that is recomputed. Other networks encode each mutated
window in full, and the other element once.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epitool.genome import DnaArray, FloatArray
from epitool.models.neural.hardware import Hardware, translate_memory_errors
from epitool.models.neural.layers import ConvReluMaxPool, encode_channels
from epitool.models.neural.networks import DenseHeadNetwork, Network
from epitool.runtime import parallel
from epitool.runtime.progress import Progress

_BATCH_SIZE = 64  # mutated windows


def _combine(network: Network, encodings: Sequence[Tensor], anchor: int, mutated: Tensor) -> Tensor:
    """Compute a logit for each of the `mutated` encodings, paired with the other element."""
    other = encodings[1 - anchor]
    other = other.expand(len(mutated), *other.shape[1:])
    return network.combine_encodings(*((mutated, other) if anchor == 0 else (other, mutated)))


def _mutate_in_full(
    network: Network, encodings: Sequence[Tensor], anchor: int, codes: Tensor, logits: Tensor
) -> None:
    positions, bases = (encode_channels(codes)[0].T == 0).nonzero(as_tuple=True)
    progress = Progress("Mutagenesis", len(positions), "substitutions")
    for rows in parallel.split_range(len(positions), _BATCH_SIZE):
        windows = codes.repeat(rows.stop - rows.start, 1)
        windows.scatter_(1, positions[rows, None], (1 << bases[rows, None]).to(torch.uint8))
        mutated = network.encode_element(anchor, windows)
        logits[positions[rows], bases[rows]] = _combine(network, encodings, anchor, mutated)
        progress.advance(len(windows))


def _build_base_terms(layer: ConvReluMaxPool) -> tuple[Tensor, int]:
    """Tabulate what a base adds to the convolution outputs around a block of `pool_size` bases.

    Block n begins at base n * pool_size, and affects consecutive pools from n + `first_pool`.
    Return the (block position, base, output, kernel) terms, and `first_pool`.
    """
    size = layer.pool_size
    width = layer.weight.shape[2]
    padding = layer.padding[0]
    first_pool = (padding - width + 1) // size
    last_pool = (padding + size - 1) // size
    outputs = torch.arange(first_pool * size, (last_pool + 1) * size, device=layer.weight.device)
    taps = torch.arange(size, device=outputs.device)[:, None] + padding - outputs
    is_covered = (taps >= 0) & (taps < width)
    terms = layer.weight[:, :, taps.clamp(0, width - 1)] * is_covered
    return terms.permute(2, 1, 3, 0).contiguous(), first_pool


def _mutate_incrementally(
    network: DenseHeadNetwork,
    layer: ConvReluMaxPool,
    encodings: Sequence[Tensor],
    anchor: int,
    codes: Tensor,
    logits: Tensor,
) -> None:
    size = layer.pool_size
    length = codes.shape[1]
    pool_count = layer.count_pools(length)
    one_hot = encode_channels(codes)
    outputs = F.conv1d(F.pad(one_hot, layer.padding), layer.weight, layer.bias)[0].T
    outputs = outputs[: pool_count * size].reshape(pool_count, size, -1).contiguous()
    pooled = outputs.amax(1).relu()
    first_row = 0 if anchor == 0 else len(network.dense.weight) - pooled.numel()
    dense_rows = network.dense.weight[first_row:][: pooled.numel()].unflatten(0, pooled.shape)
    terms, first_pool = _build_base_terms(layer)
    terms = terms.unflatten(2, (-1, size))
    is_substitution = one_hot[0].T == 0
    reference_base = one_hot[0].argmax(0)
    is_known = one_hot[0].amax(0)  # N adds nothing to the outputs
    block_positions = torch.arange(size, device=codes.device)

    for block, positions in enumerate(parallel.split_range(length, size)):
        start = block + first_pool
        pools = slice(max(start, 0), min(start + terms.shape[2], pool_count))
        count = positions.stop - positions.start
        block_terms = terms[:count, :, pools.start - start : pools.stop - start]
        reference_terms = block_terms[block_positions[:count], reference_base[positions]]
        deleted = torch.addcmul(
            outputs[pools], reference_terms, is_known[positions, None, None, None], value=-1
        )
        mask = is_substitution[positions]
        changes = (deleted[:, None] + block_terms).amax(3)[mask].relu_().sub_(pooled[pools])
        mutated = torch.addmm(
            encodings[anchor], changes.flatten(1), dense_rows[pools].flatten(0, 1)
        )
        logits[positions][mask] = _combine(network, encodings, anchor, mutated)


@torch.no_grad()
@translate_memory_errors()
def compute_substitution_effects(
    network: Network, hardware: Hardware, windows: Sequence[DnaArray]
) -> tuple[float, FloatArray, FloatArray]:
    """Return a pair's score, then the (length, 4) changes of its logit for each of its `windows`.

    They are in ACGT order, and 0 for the reference base. `hardware` must be fp32.
    """
    codes = [torch.tensor(window[None], device=hardware.device) for window in windows]
    effects = []
    with hardware.configure_torch(network):
        torch.set_num_threads(parallel.get_thread_count())
        encodings = [network.encode_element(anchor, window) for anchor, window in enumerate(codes)]
        reference_logit = network.combine_encodings(*encodings)
        for anchor, window in enumerate(codes):
            logits = reference_logit.repeat(window.shape[1], 4)
            branch = network.get_branch(anchor)
            if isinstance(network, DenseHeadNetwork) and isinstance(branch, ConvReluMaxPool):
                _mutate_incrementally(network, branch, encodings, anchor, window, logits)
            else:
                _mutate_in_full(network, encodings, anchor, window, logits)
            effects.append((logits - reference_logit).cpu().double().numpy())
    return float(reference_logit.cpu().double().sigmoid()), effects[0], effects[1]
