"""The CNN paper's network and its two variants, which differ in their branches.

    enhancer -> convolution, ReLU, max-pooling --+
                                                 +-> dense, batch norm, ReLU, dropout -> logit
    promoter -> convolution, ReLU, max-pooling --+

The paper gives no layer sizes for the variants, so those are epitool's choice.
"""

import math

import torch
from torch import Tensor, nn

from epitool.models.neural.layers import (
    ChannelsFirst,
    ConvReluMaxPool,
    RowConv,
    WideDense,
    build_classifier,
)
from epitool.models.neural.networks import DenseHeadNetwork, NetworkShape


class Cnn(DenseHeadNetwork):
    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        branches, feature_counts = zip(
            *(self.build_branch(shape, length) for length in shape.lengths)
        )
        self.branches = nn.ModuleList(branches)
        self.dense = WideDense(sum(feature_counts), shape.dense)
        self.classifier = build_classifier(shape.dense, shape.dropout)

    def build_branch(self, shape: NetworkShape, length: int) -> tuple[nn.Module, int]:
        """Return a branch for windows of `length` bases, and its number of output features."""
        convolution = ConvReluMaxPool(shape.kernels, shape.kernel_width, shape.pool)
        return convolution, convolution.count_pools(length) * shape.kernels

    def initialize_weights(self, positive_rate: float) -> None:
        """Set Glorot weights, except for an output layer that predicts `positive_rate`.

        At the paper's low learning rate, training neither moves the output bias far nor removes
        random initial logits from unseen sequences, so those would remain in the scores as noise.
        """
        super().initialize_weights(positive_rate)
        *_, output_layer = self.classifier.children()
        log_odds = math.log(positive_rate / (1 - positive_rate))
        nn.init.zeros_(output_layer.get_parameter("weight"))
        nn.init.constant_(output_layer.get_parameter("bias"), log_odds)


class DeepCnn(Cnn):
    """Each branch ends in a second convolution and max-pooling."""

    def build_branch(self, shape: NetworkShape, length: int) -> tuple[nn.Module, int]:
        first = ConvReluMaxPool(shape.kernels, shape.kernel_width, shape.pool)
        second = ChannelsFirst(
            RowConv(shape.kernels, shape.kernels, 3),
            nn.MaxPool2d((1, 2), ceil_mode=True),
            nn.ReLU(),
        )
        output_length = math.ceil(first.count_pools(length) / 2)
        return nn.Sequential(first, second), output_length * shape.kernels


class Inception(Cnn):
    """Each branch ends in a one-dimensional version of Inception-v4's module A."""

    def build_branch(self, shape: NetworkShape, length: int) -> tuple[nn.Module, int]:
        first = ConvReluMaxPool(shape.kernels, shape.kernel_width, shape.pool)
        path_channels = max(shape.kernels // 4, 1)
        second = ChannelsFirst(_InceptionA(shape.kernels, path_channels))
        return nn.Sequential(first, second), first.count_pools(length) * 4 * path_channels


def _build_conv_block(in_channels: int, out_channels: int, width: int) -> nn.Module:
    convolution = RowConv(in_channels, out_channels, width, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class _InceptionA(nn.Module):
    def __init__(self, in_channels: int, path_channels: int) -> None:
        super().__init__()
        bottleneck_channels = max(path_channels * 2 // 3, 1)
        self.paths = nn.ModuleList(
            [
                nn.Sequential(
                    nn.AvgPool2d((1, 3), 1, (0, 1), count_include_pad=False),
                    _build_conv_block(in_channels, path_channels, 1),
                ),
                _build_conv_block(in_channels, path_channels, 1),
                nn.Sequential(
                    _build_conv_block(in_channels, bottleneck_channels, 1),
                    _build_conv_block(bottleneck_channels, path_channels, 3),
                ),
                nn.Sequential(
                    _build_conv_block(in_channels, bottleneck_channels, 1),
                    _build_conv_block(bottleneck_channels, path_channels, 3),
                    _build_conv_block(path_channels, path_channels, 3),
                ),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([path(features) for path in self.paths], 1)
