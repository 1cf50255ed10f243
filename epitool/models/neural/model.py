"""The `Model` implementation for networks, and motif extraction from their first layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from epitool import registry
from epitool.errors import UserError
from epitool.genome import DnaArray, FloatArray, IntArray
from epitool.genome.dna import BASE_INDEX
from epitool.genome.motifs import Motif
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.models.base import Examples, FitContext, Model
from epitool.models.neural import training_loop
from epitool.models.neural.hardware import Hardware, translate_memory_errors
from epitool.models.neural.inference import NetworkScorer
from epitool.models.neural.layers import ConvReluMaxPool, encode_one_hot
from epitool.models.neural.networks import Network, NetworkShape, build_network
from epitool.models.neural.user_network import UserNetwork, create_seeded_module
from epitool.registry import ModelConfig
from epitool.runtime import parallel

WEIGHTS_FILENAME = "weights.safetensors"
_MAX_MOTIF_ELEMENTS = 1000
_MOTIF_SITE_FRACTION = 0.2  # of the elements: those with the highest activation define a motif


@torch.no_grad()
def _find_best_matches(weight: torch.Tensor, codes: DnaArray) -> tuple[FloatArray, IntArray]:
    """Return each kernel's maximum activation in each window and its offset: (windows, kernels)."""
    activations = []
    offsets = []
    for rows in parallel.split_range(len(codes), 16):
        dna = encode_one_hot(torch.as_tensor(codes[rows])).transpose(1, 2).float()
        activation, offset = F.conv1d(dna, weight).max(2)
        activations.append(activation)
        offsets.append(offset)
    return torch.cat(activations).numpy(), torch.cat(offsets).numpy()


def extract_first_layer_motifs(network: Network, pairs: Pairs, seed: int) -> list[Motif]:
    """Compute the base frequencies at each kernel's strongest matches in `pairs`, per branch."""
    rng = np.random.default_rng(seed)
    motifs = []
    for anchor, (anchor_name, elements) in enumerate(zip(ANCHOR_NAMES, pairs.anchors)):
        layers = network.get_branch(anchor).modules()
        weight = next(layer.weight for layer in layers if isinstance(layer, ConvReluMaxPool))
        kernel_count, _, width = weight.shape
        sampled = rng.permutation(np.unique(elements.index))[:_MAX_MOTIF_ELEMENTS]
        codes = elements.required_sequence[sampled]
        codes = np.pad(codes, ((0, 0), (0, max(width - elements.length, 0))))
        activations, offsets = _find_best_matches(weight.cpu(), codes)
        site_count = max(int(len(codes) * _MOTIF_SITE_FRACTION), 1)
        for kernel in range(kernel_count):
            rows = np.argsort(-activations[:, kernel])[:site_count]
            bases = BASE_INDEX[codes[rows[:, None], offsets[rows, kernel, None] + np.arange(width)]]
            counts = (bases[:, :, None] == np.arange(4)).sum(0) + 0.25
            name = f"{anchor_name}_{kernel + 1}"
            motifs.append(Motif(name, name, counts / counts.sum(1, keepdims=True), len(rows)))
    return motifs


@dataclass(frozen=True)
class NetworkState:
    lengths: tuple[int, int]  # of the enhancer and promoter windows, in bases
    hardware: Hardware  # used for training


def _build_from_config(
    config: ModelConfig, lengths: tuple[int, int], factory: Callable[[], Any] | None
) -> Network:
    if config.model == registry.USER_MODULE.name:
        if factory is None:
            raise UserError(
                "This model has the weights of a user's module, but not its code. Pass its "
                "factory as `model` to `predict()`, `compute_attributions()`, `train()` or "
                "epitool.load_torch_module.",
                code="missing_factory",
            )
        return UserNetwork(create_seeded_module(factory, config.seed), lengths)
    sizes = config.network
    shape = NetworkShape(
        lengths, sizes.kernels, sizes.kernel_width, sizes.pool, sizes.dense, sizes.dropout
    )
    return build_network(config.model, shape, config.version)


def _load_weights(network: Network, directory: Path) -> None:
    weights = load_file(directory / WEIGHTS_FILENAME)
    if isinstance(network, UserNetwork):
        network.load_weights(weights)
    else:
        network.load_state_dict(weights, assign=True)


def _select_hardware(config: ModelConfig, device: str, precision: str, engine: str) -> Hardware:
    has_kernels = config.model != registry.USER_MODULE.name
    return Hardware.select(device, precision, engine if has_kernels else "plain")


class NeuralModel(Model):
    State = NetworkState
    threshold = 0.5

    def __init__(self, network: Network, hardware: Hardware, state: NetworkState) -> None:
        self.network = network
        self.state = state
        if isinstance(network, UserNetwork):
            # Its output layer would be autocast, and bf16 has too few values to rank pairs.
            hardware = replace(hardware, precision="fp32")
        self.hardware = hardware  # for scoring
        self._scorer = NetworkScorer(network, hardware)

    @classmethod
    @translate_memory_errors(training=True)
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        settings = config.network
        pairs = examples.pairs
        hardware = _select_hardware(config, context.device, settings.precision, settings.engine)
        lengths = pairs.enhancer.length, pairs.promoter.length
        torch.manual_seed(config.seed)
        network = _build_from_config(config, lengths, context.factory)
        if context.pretrained_directory:
            _load_weights(network, context.pretrained_directory)
        else:
            network.initialize_weights(float(pairs.labels.mean()))
        history = training_loop.train_network(
            network,
            pairs,
            context.shards,
            settings,
            hardware,
            seed=config.seed,
            checkpoint_directory=context.checkpoint_directory,
            description=context.description,
        )
        model = cls(network, hardware, NetworkState(lengths, hardware))
        model.history = history
        return model

    @classmethod
    @translate_memory_errors()
    def load(
        cls,
        config: ModelConfig,
        directory: Path,
        state: Any,
        device: str,
        *,
        factory: Callable[[], Any] | None = None,
        engine: str = "auto",
    ) -> Self:
        """Load a network. `state` may also be its JSON, so that this is a `ModelLoader`."""
        state = state if isinstance(state, NetworkState) else msgspec.convert(state, NetworkState)
        precision = "fp32" if config.network.precision == "fp32" else "auto"
        hardware = _select_hardware(config, device, precision, engine)
        network = _build_from_config(config, state.lengths, factory)
        _load_weights(network, directory)
        hardware.install_kernels(network.to(hardware.device))
        return cls(network, hardware, state)

    @translate_memory_errors()
    def save(self, directory: Path) -> None:
        training_loop.write_tensors(directory / WEIGHTS_FILENAME, self.network.state_dict())

    @translate_memory_errors()
    def score(self, examples: Examples) -> FloatArray:
        return self._scorer(examples.pairs)

    @translate_memory_errors()
    def extract_motifs(self, pairs: Pairs, seed: int) -> list[Motif]:
        return extract_first_layer_motifs(self.network, pairs, seed)

    def get_network(self) -> Network:
        return self.network
