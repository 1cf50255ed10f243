"""SPEID's small model, whose branch outputs are concatenated along the sequence.

enhancer -> convolution, ReLU, max-pooling --+
                                             +-> bidirectional LSTM -> dense -> logit
promoter -> convolution, ReLU, max-pooling --+
"""

import torch
from torch import Tensor, nn

from epitool.models.neural.layers import ChannelsFirst, ConvReluMaxPool, WideDense, build_classifier
from epitool.models.neural.networks import Network, NetworkShape

_LSTM_UNITS = 50


class Speid(Network):
    convolution_l2 = 1e-5

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        branches = [
            ConvReluMaxPool(shape.kernels, shape.kernel_width, shape.pool, padded=False)
            for _ in shape.lengths
        ]
        step_count = sum(map(ConvReluMaxPool.count_pools, branches, shape.lengths))
        self.branches = nn.ModuleList(branches)
        self.before = ChannelsFirst(nn.BatchNorm2d(shape.kernels), nn.Dropout(shape.dropout / 2))
        self.lstm = nn.LSTM(shape.kernels, _LSTM_UNITS, batch_first=True, bidirectional=True)
        self.after = ChannelsFirst(nn.BatchNorm2d(2 * _LSTM_UNITS), nn.Dropout(shape.dropout))
        self.dense = WideDense(step_count * 2 * _LSTM_UNITS, shape.dense)
        self.classifier = build_classifier(shape.dense, shape.dropout)
        self.logit_norm: nn.Module = nn.BatchNorm1d(1)

    def restore_version(self, version: int) -> None:
        if version == 1:
            self.logit_norm = nn.Identity()

    def compute_logits(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        hidden_states, _ = self.lstm(self.before(torch.cat([enhancer, promoter], 1)))
        logits = self.classifier(self.dense(self.after(hidden_states)))
        return self.logit_norm(logits[:, None]).squeeze(1)
