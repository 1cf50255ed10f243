"""SPEID's batch norm on the logit, its L2 penalties, and fits of version 1."""

import copy

import numpy as np
import pytest
import torch
from msgspec import structs

from epitool import registry
from epitool.genome.pairs import Elements, Pairs
from epitool.models.base import Examples, load_model
from epitool.models.neural import networks
from epitool.models.neural.model import WEIGHTS_FILENAME
from epitool.models.neural.training_loop import write_tensors
from epitool.models.neural.training_step import Trainer
from epitool.registry import ModelConfig
from tests.models.neural.helpers import (
    HARDWARE,
    NUMBA_FP32,
    ODD_SHAPE,
    PLAIN,
    compute_relative_error,
    make_network_and_batches,
)

# Computed by release 047cc25 from the weights and sequences of `score_version_1`.
VERSION_1_SCORES = [0.52203211, 0.51544485, 0.52850459, 0.53119438]


def score_version_1(directory):
    sizes = {"kernels": 4, "kernel_width": 5, "pool": 4, "dense": 6, "dropout": 0.5}
    settings = structs.replace(registry.MODELS["speid"].defaults, precision="fp32", **sizes)
    network = networks.build_network("speid", networks.NetworkShape((40, 30), **sizes))
    rng = np.random.RandomState(0)
    weights = {}
    for name, tensor in sorted(network.state_dict().items()):
        if not name.startswith("logit_norm."):
            lower_bound = 0.1 if name.endswith("running_var") else -0.5
            weights[name] = torch.tensor(rng.uniform(lower_bound, 0.5, tensor.shape)).to(tensor)
    write_tensors(directory / WEIGHTS_FILENAME, weights)
    hardware = {"device": "cpu", "precision": "fp32", "engine": "numba"}
    state = {"lengths": [40, 30], "hardware": hardware}
    model = load_model(ModelConfig("speid", 1, settings), directory, state, "cpu")
    index = np.arange(4)
    anchors = [
        Elements(index, index, size, sequence=(1 << rng.randint(4, size=(4, size))).astype("u1"))
        for size in (40, 30)
    ]
    return model.score(Examples(Pairs(*anchors)))


def test_speid_version_1_reproduces_release_scores(tmp_path):
    assert registry.MODELS["speid"].version > 1
    assert score_version_1(tmp_path) == pytest.approx(VERSION_1_SCORES, abs=1e-6)


@pytest.mark.parametrize("hardware", HARDWARE, ids=str)
def test_speid_normalizes_logit_in_fp32(hardware):
    network, [(enhancer, promoter, _), *_] = make_network_and_batches(ODD_SHAPE, "speid")
    network.to(hardware.device)
    with hardware.autocast():
        logits = network(enhancer.to(hardware.device), promoter.to(hardware.device)).detach()
    assert logits.dtype == torch.float32 and logits.shape == (len(enhancer),)
    assert logits.mean().item() == pytest.approx(0, abs=1e-5)
    assert logits.std(correction=0).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("name", "expected_l2"), [("speid", 1e-5), ("cnn", 0)])
def test_trainer_penalizes_convolutions_only_for_speid(name, expected_l2):
    network, _ = make_network_and_batches(ODD_SHAPE, name)
    optimizer = Trainer(network, PLAIN, 1e-5, 1e-6).optimizer
    names = {parameter: name for name, parameter in network.named_parameters()}
    actual = {
        names[parameter]: group["weight_decay"] / 2
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert actual == dict.fromkeys(names.values(), 0) | {
        "dense.weight": 1e-6,
        "branches.0.weight": expected_l2,
        "branches.1.weight": expected_l2,
    }


def test_trainer_applies_convolution_l2_as_loss_term():
    network, [(enhancer, promoter, label), *_] = make_network_and_batches(ODD_SHAPE, "speid")
    network.convolution_l2 = 0.1  # large enough to dominate the rounding compute_relative_error
    trainer = Trainer(copy.deepcopy(network), NUMBA_FP32, 1e-5, 0)
    trainer.step(enhancer, promoter, label)
    loss = network.compute_loss(
        network.get_branch(0)(enhancer), network.get_branch(1)(promoter), label, None
    )
    (loss + 0.1 * sum(branch.weight.square().sum() for branch in network.branches)).backward()
    for index, branch in enumerate(network.branches):
        first_moment = trainer.get_state()[f"adam.branches.{index}.weight.exp_avg"]
        assert compute_relative_error(10 * first_moment, branch.weight.grad) < 1e-4
