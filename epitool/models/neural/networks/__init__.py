"""The interface between the network architectures and the training and inference code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from epitool import registry
from epitool.models.neural.layers import WideDense


@dataclass(frozen=True)
class NetworkShape:
    lengths: Sequence[int]  # of the enhancer and promoter windows, in bases
    kernels: int
    kernel_width: int
    pool: int
    dense: int
    dropout: float


class Network(nn.Module, ABC):
    """One branch per element, and a head that combines their outputs.

    The attribute names of submodules are the keys of stored weights, so they must not change.
    An `anchor` is 0 for the enhancer and 1 for the promoter.
    """

    branches: nn.ModuleList
    uses_balanced_batches = False
    uses_bounds = False  # whether the loss needs each element's position in its window
    supports_cuda_graphs = True
    convolution_l2 = 0.0  # the coefficient of the L2 penalty on each ConvReluMaxPool's weight

    def restore_version(self, version: int) -> None:
        """Revert the layers to those of model version `version`, so that its weights load."""

    @abstractmethod
    def compute_logits(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        """Apply the head to the branch outputs, and return (batch,) logits."""

    def forward(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        return self.compute_logits(self.get_branch(0)(enhancer), self.get_branch(1)(promoter))

    def compute_loss(
        self, enhancer: Tensor, promoter: Tensor, label: Tensor, bounds: Tensor | None
    ) -> Tensor:
        """Compute the mean loss from the branch outputs. `bounds` is (batch, anchors, 2)."""
        return F.binary_cross_entropy_with_logits(self.compute_logits(enhancer, promoter), label)

    def freeze_branches(self) -> None:
        # Without eval(), batch norm would still update its running statistics.
        self.branches.requires_grad_(False).eval()

    def get_branch(self, anchor: int) -> nn.Module:
        is_shared = len(self.branches) == 1
        return self.branches[0 if is_shared else anchor]

    def encode_element(self, anchor: int, codes: Tensor) -> Tensor:
        """Run the inference steps that depend on one element only, so that they can be cached."""
        return self.get_branch(anchor)(codes)

    def combine_encodings(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        """Compute logits from the outputs of `encode_element`."""
        return self.compute_logits(enhancer, promoter)

    def initialize_weights(self, positive_rate: float) -> None:
        """Set Glorot uniform weights and zero biases. `positive_rate` is the mean label."""
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)
            elif "bias" in name:
                nn.init.zeros_(parameter)


class DenseHeadNetwork(Network):
    """A network whose head is `dense` on the concatenated branch outputs, then `classifier`."""

    dense: WideDense
    classifier: nn.Module

    def compute_logits(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        return self.classifier(self.dense(enhancer, promoter))

    def encode_element(self, anchor: int, codes: Tensor) -> Tensor:
        """Include the element's term of `dense`, which is a sum of one term per element."""
        features = self.get_branch(anchor)(codes).flatten(1)
        if anchor == 0:
            return self.dense.multiply_inputs([features])
        first_row = len(self.dense.weight) - features.shape[1]
        return self.dense.multiply_inputs([features], first_row) + self.dense.bias

    def combine_encodings(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        return self.classifier(enhancer + promoter)


def build_network(name: str, shape: NetworkShape, version: int | None = None) -> Network:
    """Build an uninitialized network with the layers of `version`, by default the current one."""
    network: Network = registry.import_object(registry.MODELS[name].architecture)(shape)
    if version is not None:
        network.restore_version(version)
    return network
