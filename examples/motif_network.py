"""A network of your own. From the repository's root:

epitool train --model examples.motif_network:MotifNetwork
"""

import torch
from torch import nn


class MotifNetwork(nn.Module):
    """Finds motifs anywhere in each window, then scores their combination."""

    def __init__(self, kernel_count=32, kernel_width=12):
        super().__init__()
        # --freeze and --transfer freeze the submodule of this name.
        self.branches = nn.ModuleList(nn.Conv1d(4, kernel_count, kernel_width) for _ in range(2))
        self.head = nn.Sequential(
            nn.BatchNorm1d(2 * kernel_count),
            nn.Linear(2 * kernel_count, 32),
            nn.ReLU(),
            nn.Linear(32, 1),
        )

    def forward(self, enhancer, promoter):
        """Map two one-hot tensors of shape (batch, 4, length) to logits of shape (batch,)."""
        enhancer_motifs = self.branches[0](enhancer).amax(2)
        promoter_motifs = self.branches[1](promoter).amax(2)
        return self.head(torch.cat([enhancer_motifs, promoter_motifs], 1)).squeeze(1)
