"""The layers that the networks share.

ConvReluMaxPool and WideDense take nearly all the run time. Their PyTorch code is the reference
implementation, and `Hardware.install_kernels` can replace it by setting their `engine`.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epitool.errors import require
from epitool.settings import MAX_PARAMETERS


def encode_one_hot(codes: Tensor) -> Tensor:
    """Convert (..., length) DNA codes to (..., length, 4) uint8, in ACGT order."""
    return codes[..., None] >> torch.arange(4, dtype=torch.uint8, device=codes.device) & 1


def encode_channels(codes: Tensor) -> Tensor:
    """Convert (batch, length) DNA codes to contiguous (batch, 4, length) float32, in ACGT order."""
    base_codes = 1 << torch.arange(4, dtype=torch.uint8, device=codes.device)[:, None]
    one_hot = codes.new_empty((len(codes), 4, codes.shape[1]), dtype=torch.float32)
    return torch.eq(codes[:, None], base_codes, out=one_hot)


class ConvReluMaxPool(nn.Module):
    """Maps (batch, length) DNA codes to (batch, pools, kernels) activations."""

    def __init__(
        self, kernel_count: int, width: int, pool_size: int, *, padded: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(kernel_count, 4, width))
        self.bias = nn.Parameter(torch.empty(kernel_count))
        self.pool_size = pool_size
        self.padding = ((width - 1) // 2, width // 2) if padded else (0, 0)
        self.engine: Callable[..., Tensor] | None = None

    def count_pools(self, length: int) -> int:
        width = self.weight.shape[2]
        pool_count = (length + sum(self.padding) - width + 1) // self.pool_size
        require(
            pool_count > 0,
            f"Windows of {length} bases are too short for `kernel_width={width}` and "
            f"`pool={self.pool_size}`. Use smaller values.",
            code="window_too_short",
        )
        return pool_count

    def forward(self, codes: Tensor) -> Tensor:
        if self.engine:
            pool_count = self.count_pools(codes.shape[1])
            return self.engine(
                codes, self.weight, self.bias, self.padding[0], self.pool_size, pool_count
            )
        dna = encode_one_hot(F.pad(codes, self.padding)).transpose(1, 2).to(self.weight.dtype)
        activations = F.relu(F.conv1d(dna, self.weight, self.bias))
        return F.max_pool1d(activations, self.pool_size).transpose(1, 2)


class WideDense(nn.Module):
    """A dense layer on the concatenation of its flattened inputs. `weight` is (features, units)."""

    def __init__(self, feature_count: int, unit_count: int) -> None:
        super().__init__()
        require(
            feature_count * unit_count <= MAX_PARAMETERS,
            f"The dense layer would have {feature_count * unit_count:,} weights, and the limit is "
            f"{MAX_PARAMETERS:,}. Increase `pool`, or reduce `kernels` or `dense`.",
            code="network_too_large",
        )
        self.weight = nn.Parameter(torch.empty(feature_count, unit_count))
        self.bias = nn.Parameter(torch.empty(unit_count))
        self.engine: Callable[[Sequence[Tensor], int], Tensor] | None = None

    def multiply_inputs(self, inputs: Sequence[Tensor], first_row: int = 0) -> Tensor:
        """Multiply `inputs` by the rows of `weight` from `first_row`, in float32 without bias."""
        flattened = [input.flatten(1) for input in inputs]
        if self.engine:
            return self.engine(flattened, first_row)
        features = torch.cat(flattened, 1)
        weight: Tensor = self.weight
        # Even a slice of all rows would make the backward pass copy the full gradient.
        if features.shape[1] < len(weight):
            weight = weight[first_row : first_row + features.shape[1]]
        return (features @ weight).float()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.multiply_inputs(inputs) + self.bias


class Logit(nn.Linear):
    """The output layer, always in float32: bf16 has too few distinct values to rank pairs."""

    def __init__(self, feature_count: int) -> None:
        super().__init__(feature_count, 1)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float()).squeeze(1)


class ChannelsFirst(nn.Sequential):
    """Applies 2D layers to (batch, length, channels), viewed as (batch, channels, 1, length).

    That view is in PyTorch's channels-last memory format. 1D layers lack one, and would copy.
    """

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.unsqueeze(1).movedim(3, 1)).movedim(1, 3).squeeze(1)


class RowConv(nn.Conv1d):
    """A length-preserving convolution of odd `width`, on (batch, channels, 1, length)."""

    def __init__(self, in_channels: int, out_channels: int, width: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, width, padding="same", bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight.unsqueeze(2), self.bias, padding="same")


def build_classifier(unit_count: int, dropout: float) -> nn.Module:
    """Build the layers that follow a dense layer of `unit_count` units."""
    return nn.Sequential(
        nn.BatchNorm1d(unit_count), nn.ReLU(), nn.Dropout(dropout), Logit(unit_count)
    )
