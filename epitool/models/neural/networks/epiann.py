"""EPIANN: a shared convolution, attention in both directions, and a bilinear interaction map.

enhancer, promoter -> convolution, ReLU, max-pooling -> attention
attention -> bilinear map -> top k -> dense, ReLU -> logit
attention -> element bounds (an auxiliary loss)
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epitool.models.neural.layers import ConvReluMaxPool, Logit
from epitool.models.neural.networks import Network, NetworkShape

_ATTENTION_UNITS = 32
_TOP_K = 32
_CLASSIFICATION_LOSS_WEIGHT = 10


class Epiann(Network):
    uses_balanced_batches = True
    uses_bounds = True

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        convolution = ConvReluMaxPool(shape.kernels, shape.kernel_width, shape.pool)
        pool_counts = [convolution.count_pools(length) for length in shape.lengths]
        self.top_k = min(_TOP_K, pool_counts[0] * pool_counts[1])
        self.branches = nn.ModuleList([convolution])
        self.dropout = nn.Dropout(shape.dropout)
        self.keys = nn.ModuleList(nn.Linear(shape.kernels, _ATTENTION_UNITS) for _ in pool_counts)
        self.affinity = nn.Linear(_ATTENTION_UNITS, 1, bias=False)
        self.bilinear = nn.Linear(shape.kernels, shape.kernels, bias=False)
        self.classifier = nn.Sequential(
            nn.Linear(self.top_k, shape.dense), nn.ReLU(), Logit(shape.dense)
        )
        self.locators = nn.ModuleList(nn.Linear(count, 2) for count in pool_counts)

    def _apply_attention(self, enhancer: Tensor, promoter: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and the mean attention on each position of each element."""
        enhancer = self.dropout(enhancer)
        promoter = self.dropout(promoter)
        joint = torch.tanh(self.keys[0](enhancer)[:, :, None] + self.keys[1](promoter)[:, None])
        affinity = self.affinity(joint).squeeze(3)
        enhancer_attention = affinity.softmax(1).transpose(1, 2)
        promoter_attention = affinity.softmax(2)
        enhancer_context = self.bilinear(enhancer_attention @ enhancer)
        promoter_context = promoter_attention @ promoter
        interactions = enhancer_context @ promoter_context.transpose(1, 2)
        logits = self.classifier(interactions.flatten(1).topk(self.top_k).values)
        return logits, [enhancer_attention.mean(1), promoter_attention.mean(1)]

    def compute_logits(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        return self._apply_attention(enhancer, promoter)[0]

    def compute_loss(
        self, enhancer: Tensor, promoter: Tensor, label: Tensor, bounds: Tensor | None
    ) -> Tensor:
        logits, attention = self._apply_attention(enhancer, promoter)
        loss = _CLASSIFICATION_LOSS_WEIGHT * F.binary_cross_entropy_with_logits(logits, label)
        if bounds is None:
            return loss
        predicted_bounds = [locator(weights) for locator, weights in zip(self.locators, attention)]
        return loss + F.mse_loss(torch.stack(predicted_bounds, 1).float(), bounds)
