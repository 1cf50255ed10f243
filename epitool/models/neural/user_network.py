"""The adapter from a user's `nn.Module` to the training loop and the scorer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from epitool.errors import UserError, require
from epitool.models.neural.layers import encode_channels
from epitool.models.neural.networks import Network

_PROBE_BATCH_SIZE = 3  # not 1, 2 or 4, which another dimension is likely to have


def create_seeded_module(factory: Callable[[], Any], seed: int) -> nn.Module:
    """Call `factory` with PyTorch seeded, and leave the caller's random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return factory()


class UserNetwork(Network):
    """Wraps a module that maps one-hot (enhancer, promoter) to logits. Its branches are opaque."""

    supports_cuda_graphs = False  # the module may synchronize, or branch on its data

    def __init__(self, module: nn.Module, lengths: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList([nn.Identity()])
        self.module = module.cpu()
        self._check_output(lengths)

    @torch.no_grad()
    def _check_output(self, lengths: Sequence[int]) -> None:
        """Run one batch, which also materializes any lazy layers."""
        name = type(self.module).__name__
        codes = [torch.ones(_PROBE_BATCH_SIZE, length, dtype=torch.uint8) for length in lengths]
        inputs = [encode_channels(window) for window in codes]
        input_shapes = " and ".join(str(tuple(window.shape)) for window in inputs)
        try:
            output = self.module.eval()(*inputs)
        except Exception as error:  # the user's code can raise anything
            raise UserError(
                f"{name}.forward(enhancer, promoter) failed on float32 inputs of shapes "
                f"{input_shapes}: {type(error).__name__}: {error}",
                code="invalid_model",
            ) from error
        is_tensor = isinstance(output, Tensor)
        actual = f"shape {tuple(output.shape)}" if is_tensor else f"a {type(output).__name__}"
        require(
            is_tensor and output.shape == (_PROBE_BATCH_SIZE,),
            f"{name}.forward returned {actual} for inputs of shapes {input_shapes}, but must "
            f"return one logit per pair: shape ({_PROBE_BATCH_SIZE},). After nn.Linear(n, 1), "
            "call squeeze(1).",
            code="invalid_output_shape",
        )

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)  # by copying, which keeps tied weights tied
        except RuntimeError as error:
            raise UserError(
                f"The stored weights do not fit {type(self.module).__name__}. Pass the factory "
                f"that they were trained with as `model`. {' '.join(str(error).split())[:300]}",
                code="factory_mismatch",
            ) from None

    def initialize_weights(self, positive_rate: float) -> None:
        """Keep the module's own initialization."""

    def freeze_branches(self) -> None:
        branches = getattr(self.module, "branches", None)
        if not isinstance(branches, nn.Module):
            raise UserError(
                f"Freezing requires that {type(self.module).__name__} has a submodule named "
                "'branches', which holds the layers to freeze.",
                code="invalid_model",
            )
        branches.requires_grad_(False).eval()

    def compute_logits(self, enhancer: Tensor, promoter: Tensor) -> Tensor:
        # A final batch of one pair loses its dimension in a module that calls squeeze().
        return self.module(encode_channels(enhancer), encode_channels(promoter)).float().reshape(-1)


def check_user_module(factory: Callable[[], Any], lengths: Sequence[int], frozen: bool) -> None:
    """Raise the errors that a fit of this module would raise, before any data are loaded."""
    network = UserNetwork(create_seeded_module(factory, seed=0), lengths)
    if frozen:
        network.freeze_branches()
    require(
        any(parameter.requires_grad for parameter in network.parameters()),
        f"{type(network.module).__name__} has no trainable parameters.",
        code="invalid_model",
    )
