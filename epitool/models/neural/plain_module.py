"""Conversion of a network to standard PyTorch layers on one-hot input, for tools that hook them."""

import copy

import torch
from torch import Tensor, nn

from epitool.models.neural.layers import ConvReluMaxPool, WideDense
from epitool.models.neural.networks import Network
from epitool.models.neural.user_network import UserNetwork


class OneHotConvolution(nn.Module):
    """Maps (batch, 4, length) one-hot DNA to (batch, pools, kernels) activations."""

    def __init__(self, layer: ConvReluMaxPool) -> None:
        super().__init__()
        kernel_count, _, width = layer.weight.shape
        self.padding = nn.ZeroPad1d(layer.padding)
        self.convolution = nn.Conv1d(4, kernel_count, width, device="meta")
        self.convolution.weight = layer.weight
        self.convolution.bias = layer.bias
        self.activation = nn.ReLU()
        self.pooling = nn.MaxPool1d(layer.pool_size)

    def forward(self, dna: Tensor) -> Tensor:
        return self.pooling(self.activation(self.convolution(self.padding(dna)))).transpose(1, 2)


class ConcatenatedLinear(nn.Module):
    """A linear layer on the concatenation of its flattened inputs."""

    def __init__(self, layer: WideDense) -> None:
        super().__init__()
        feature_count, unit_count = layer.weight.shape
        self.linear = nn.Linear(feature_count, unit_count, device="meta")
        self.linear.weight = nn.Parameter(layer.weight.detach().T.contiguous())
        self.linear.bias = layer.bias

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.linear(torch.cat([input.flatten(1) for input in inputs], 1))


def _replace_layers(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        if isinstance(child, ConvReluMaxPool):
            setattr(module, name, OneHotConvolution(child))
        elif isinstance(child, WideDense):
            setattr(module, name, ConcatenatedLinear(child))
        else:
            _replace_layers(child)


def convert_to_plain_module(network: Network) -> nn.Module:
    """Convert a network without fused kernels, in place. The result is in evaluation mode."""
    if isinstance(network, UserNetwork):
        return network.module.eval()
    _replace_layers(network)
    if len(network.branches) == 1:
        # DeepLIFT needs a layer per call, so a shared branch is duplicated with tied weights.
        tied_parameters = {id(parameter): parameter for parameter in network.parameters()}
        network.branches.append(copy.deepcopy(network.branches[0], tied_parameters))
    return network.eval()
