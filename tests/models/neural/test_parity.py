"""The fused engines against the plain PyTorch layers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from epitool.genome.pairs import Elements, Pairs
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.inference import NetworkScorer
from epitool.models.neural.kernels import dense_avx2, dense_avx512, dense_numba
from epitool.models.neural.kernels.adam_numba import make_adam_step, update_array
from epitool.models.neural.kernels.buffers import allocate_pooled_tensor, to_numpy
from epitool.models.neural.layers import ConvReluMaxPool, WideDense
from epitool.models.neural.networks import NetworkShape, build_network
from epitool.models.neural.optimizer import Adam
from epitool.models.neural.training_step import Trainer
from tests.models.neural.helpers import (
    HARDWARE,
    NUMBA_BF16,
    NUMBA_FP32,
    ODD_SHAPE,
    PLAIN,
    SHAPES,
    WIDE_SHAPE,
    compute_relative_error,
    generate_sequences,
    make_network_and_batches,
)
from tests.support import NETWORKS

REQUIRES_AVX512 = pytest.mark.skipif(
    not dense_avx512.is_supported(torch.bfloat16), reason="the AVX-512 bf16 kernels are not in use"
)
# Relative errors of the outputs, the gradients, and the total update over five steps. In 16 bits,
# rounding can flip a ReLU or an argmax, and Adam's first steps have full size for any gradient.
TOLERANCES = {"fp32": (1e-5, 1e-4, 5e-3), "bf16": (2e-2, 0.15, 0.25), "fp16": (2e-2, 0.15, 0.25)}
DENSE_ENGINES = [
    (dense_numba.BandedDense, torch.float32, 1e-5),
    (dense_numba.BandedDense, torch.bfloat16, 5e-3),
    (dense_avx2.Avx2Dense, torch.float32, 1e-5),
    pytest.param(dense_avx512.Avx512Dense, torch.bfloat16, 5e-3, marks=REQUIRES_AVX512),
]


def test_cnn_matches_paper_architecture():
    network, [(enhancer, promoter, _), *_] = make_network_and_batches(WIDE_SHAPE)
    features = []
    for codes, branch in zip((enhancer, promoter), network.branches):
        dna = torch.stack([codes == bit for bit in (1, 2, 4, 8)], 1).float()
        convolved = F.conv1d(F.pad(dna, (19, 20)), branch.weight, branch.bias)
        features.append(F.max_pool1d(convolved.relu(), 20).transpose(1, 2).flatten(1))
    dense = torch.cat(features, 1) @ network.dense.weight
    hidden = F.batch_norm(dense, None, None, training=True).relu()
    expected = hidden @ network.classifier[-1].weight[0]
    assert compute_relative_error(network(enhancer, promoter), expected) < 1e-5


def test_cnn_has_paper_dense_size():
    shape = NetworkShape(**WIDE_SHAPE | {"lengths": (3000, 2000), "dense": 800, "dropout": 0.2})
    with torch.device("meta"):
        assert build_network("cnn", shape).dense.weight.shape == (75_000, 800)


def test_cnn_initially_predicts_positive_rate():
    network, [(enhancer, promoter, _), *_] = make_network_and_batches(WIDE_SHAPE)
    network.initialize_weights(0.05)
    assert (network(enhancer, promoter).sigmoid() - 0.05).abs().max() < 1e-6


def test_cnn_initializes_hidden_layers_with_glorot():
    network, _ = make_network_and_batches(WIDE_SHAPE)
    network.initialize_weights(0.05)
    for weight, fan_sum in (
        (network.dense.weight, 10_500 + 80),
        (network.branches[0].weight, 160 + 12_000),
    ):
        assert weight.detach().std() == pytest.approx((2 / fan_sum) ** 0.5, rel=0.02)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("hardware", HARDWARE, ids=str)
def test_trainer_matches_plain_engine(hardware, shape):
    network, batches = make_network_and_batches(shape)
    plain = Trainer(copy.deepcopy(network), PLAIN, 1e-5, 1e-3)
    fused = Trainer(copy.deepcopy(network), hardware, 1e-5, 1e-3)
    fused.scaler = torch.amp.GradScaler(hardware.device, 64.0, enabled=hardware.precision == "fp16")
    output_tolerance, gradient_tolerance, update_tolerance = TOLERANCES[hardware.precision]
    with hardware.autocast():
        logits = fused.network(*(codes.to(hardware.device) for codes in batches[0][:2]))
    assert logits.dtype == torch.float32
    assert compute_relative_error(logits, plain.network(*batches[0][:2])) < output_tolerance
    # Biases are excluded: batch norm cancels the dense bias, so its gradient is rounding noise.
    names = [name for name, _ in network.named_parameters() if name.endswith("weight")]
    for step, batch in enumerate(batches):
        plain.step(*batch)
        fused.step(*(tensor.to(hardware.device) for tensor in batch))
        if step == 0:  # Adam's first moment is then a tenth of the gradient.
            for key in (f"adam.{name}.exp_avg" for name in names):
                error = compute_relative_error(fused.get_state()[key], plain.get_state()[key])
                assert error < gradient_tolerance, key
    for name in names:
        initial = network.state_dict()[name]
        updates = [trainer.get_state()[name].cpu() - initial for trainer in (fused, plain)]
        assert compute_relative_error(*updates) < update_tolerance, name


@pytest.mark.parametrize(
    ("batch_size", "widths", "unit_count"),
    [
        (2, (1, 1), 1),
        (33, (95, 2700), 161),
        (100, (80, 160), 80),
        (33, (4005, 763), 32),
        (100, (96, 200), 96),
        (1, (160, 5), 32),
    ],
)
@pytest.mark.parametrize(("engine", "dtype", "tolerance"), DENSE_ENGINES)
def test_dense_engine_matches_plain_layer(engine, dtype, tolerance, batch_size, widths, unit_count):
    torch.manual_seed(0)
    plain = WideDense(sum(widths), unit_count)
    plain.weight.data = torch.randn(sum(widths), unit_count).to(dtype).float()
    plain.bias.data = torch.zeros(unit_count)
    fused = copy.deepcopy(plain)
    plain_adam = torch.optim.Adam([plain.weight], 0.1, weight_decay=0.01)
    fused_adam = torch.optim.Adam([fused.weight], 0.1, weight_decay=0.01)
    fused.engine = engine(fused.weight, dtype)
    fused.engine.attach_optimizer(fused_adam)
    inputs = [torch.randn(batch_size, width).to(dtype).float() for width in widths]
    grad_output = torch.randn(batch_size, unit_count).to(dtype).float()

    def run_step(layer, optimizer):
        leaves = [input.clone().requires_grad_() for input in inputs]
        layer(*leaves).backward(grad_output)
        optimizer.step()
        return torch.cat([leaf.grad for leaf in leaves], 1)

    def assert_close(actual, expected):
        assert compute_relative_error(actual, expected) < tolerance

    assert_close(run_step(fused, fused_adam), run_step(plain, plain_adam))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_close(fused_adam.state[fused.weight][key], plain_adam.state[plain.weight][key])
    assert_close(fused.weight, plain.weight)
    plain.weight.data = fused.weight.data.to(dtype).float()
    assert_close(fused(*inputs), plain(*inputs))
    assert_close(*(layer.multiply_inputs(inputs[1:], widths[0]) for layer in (fused, plain)))


@pytest.mark.parametrize(("engine", "dtype", "tolerance"), DENSE_ENGINES)
def test_dense_engine_update_is_independent_of_requires_grad(engine, dtype, tolerance):
    torch.manual_seed(0)
    initial = torch.randn(170, 64)
    input = torch.randn(13, 170)
    grad_output = torch.randn(13, 64)
    weights = []
    for requires_grad in (True, False):
        weight = torch.nn.Parameter(initial.clone())
        layer = engine(weight, dtype)
        layer.attach_optimizer(Adam([(0.01, [weight])], 0.1))
        layer([input.clone().requires_grad_(requires_grad)], 0).backward(grad_output)
        weights.append(weight)
    assert torch.equal(*weights)
    assert compute_relative_error(weights[0], initial) > 10 * tolerance


def test_update_array_bf16_moments_track_fp32():
    """With rounding to nearest, the second moment would never decay from its early value."""
    torch.manual_seed(0)
    states = [
        (torch.zeros(1001), *torch.zeros(2, 1001, dtype=dtype))
        for dtype in (torch.bfloat16, torch.float32)
    ]
    array_states = [tuple(map(to_numpy, state)) for state in states]
    [param_group] = Adam([(0, [])], 1e-5).param_groups
    mean_gradient = torch.randn(1001)
    for step in range(1, 4001):
        gradient = to_numpy((mean_gradient + torch.randn(1001)) * (1 if step < 500 else 0.1))
        for state in array_states:
            update_array(gradient, state, gradient[:0], make_adam_step(param_group, step))
    weight_error, exp_avg_error, exp_avg_sq_error = map(compute_relative_error, *states)
    assert weight_error < 0.02
    assert exp_avg_error < 0.02
    assert exp_avg_sq_error < 0.04


def test_trainer_resumes_bf16_moments_on_plain_engine():
    network, batches = make_network_and_batches(WIDE_SHAPE)
    original = Trainer(copy.deepcopy(network), NUMBA_BF16, 1e-5, 1e-3)
    original.step(*batches[0])
    state = copy.deepcopy(original.get_state())
    assert state["adam.dense.weight.exp_avg"].dtype == torch.bfloat16
    resumed = Trainer(copy.deepcopy(network), PLAIN, 1e-5, 1e-3, state=state)
    updates = []
    for trainer in (original, resumed):
        trainer.step(*batches[1])
        updates.append(trainer.network.dense.weight - state["dense.weight"])
    assert compute_relative_error(*updates) < TOLERANCES["bf16"][2]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("hardware", [NUMBA_FP32, NUMBA_BF16], ids=str)
def test_trainer_is_independent_of_thread_count(monkeypatch, hardware, frozen):
    network, batches = make_network_and_batches(WIDE_SHAPE)
    states = []
    for count in (1, 3):
        monkeypatch.setattr("epitool.runtime.parallel.get_thread_count", lambda count=count: count)
        trainer = Trainer(copy.deepcopy(network), hardware, 1e-3, 1e-3, frozen)
        with hardware.configure_torch(trainer.network):
            for batch in batches[:2]:
                trainer.step(*batch)
        states.append(trainer.get_state())
    assert not torch.equal(states[0]["dense.weight"], network.dense.weight)
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("hardware", HARDWARE, ids=str)
def test_scan_engine_matches_plain_layer(hardware, shape, padded):
    torch.manual_seed(0)
    plain = ConvReluMaxPool(shape["kernels"], shape["kernel_width"], shape["pool"], padded=padded)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    fused = copy.deepcopy(plain).to(hardware.device)
    codes = generate_sequences(np.random.default_rng(0), 11, shape["lengths"][0])
    hardware.install_kernels(fused)
    with hardware.autocast():
        actual = fused(codes.to(hardware.device))
    expected = plain(codes)
    grad_output = torch.randn_like(expected)
    expected.backward(grad_output)
    actual.backward(grad_output.to(actual))
    output_tolerance, gradient_tolerance, _ = TOLERANCES[hardware.precision]
    assert compute_relative_error(actual, expected) < output_tolerance
    assert compute_relative_error(fused.weight.grad, plain.weight.grad) < gradient_tolerance
    assert compute_relative_error(fused.bias.grad, plain.bias.grad) < gradient_tolerance


def test_allocate_pooled_tensor_reuses_only_unreferenced_memory():
    first = allocate_pooled_tensor((3, 1001), torch.float32)
    address = first.data_ptr()
    view = to_numpy(first)[1]
    del first
    second = allocate_pooled_tensor((3, 1001), torch.float32)
    assert second.data_ptr() != address
    del view
    assert allocate_pooled_tensor((3, 1001), torch.float32).data_ptr() == address


def test_adam_matches_torch_optim():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(50)) for _ in range(2))
    optimizers = Adam([(0.01, [actual])], 0.1), torch.optim.Adam([expected], 0.1, weight_decay=0.01)
    for gradient in torch.randn(4, 50):
        for parameter, optimizer in zip((actual, expected), optimizers):
            optimizer.zero_grad()
            parameter.backward(gradient)
            optimizer.step()
    assert compute_relative_error(actual, expected) < 1e-6


def test_trainer_applies_l2_as_loss_term():
    network, [batch, *_] = make_network_and_batches(ODD_SHAPE)
    trainer = Trainer(copy.deepcopy(network), NUMBA_FP32, 1e-5, 0.1)
    trainer.step(*batch)
    loss = F.binary_cross_entropy_with_logits(network(*batch[:2]), batch[2])
    (loss + 0.1 * network.dense.weight.square().sum()).backward()
    first_moment = trainer.get_state()["adam.dense.weight.exp_avg"]
    assert compute_relative_error(10 * first_moment, network.dense.weight.grad) < 1e-4


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("cache_bytes", [2**28, 1])
def test_network_scorer_matches_forward_pass(monkeypatch, name, cache_bytes):
    monkeypatch.setattr("epitool.models.neural.inference._CACHE_BYTES", cache_bytes)
    network, [(enhancers, promoters, _), *_] = make_network_and_batches(ODD_SHAPE, name, 300)
    indices = np.random.default_rng(0).integers(300, size=(2, 700))
    anchors = [
        Elements(rows, np.arange(300), codes.shape[1], sequence=codes.numpy())
        for rows, codes in zip(indices, (enhancers, promoters))
    ]
    expected = torch.sigmoid(network.eval()(enhancers[indices[0]], promoters[indices[1]]))
    NUMBA_FP32.install_kernels(network)
    actual = NetworkScorer(network, NUMBA_FP32)(Pairs(*anchors))
    assert compute_relative_error(torch.as_tensor(actual), expected) < 1e-5


def test_trainer_recovers_from_fp16_overflow():
    network, batches = make_network_and_batches(ODD_SHAPE)
    trainer = Trainer(network, Hardware("cpu", "fp16", "plain"), 1e-3, 0)
    trainer.scaler = torch.amp.GradScaler("cpu", 2.0**30)
    initial = network.dense.weight.detach().clone()
    losses = [trainer.step(*batches[0])]
    assert torch.equal(network.dense.weight, initial)
    losses += [trainer.step(*batches[0]) for _ in range(40)]
    assert trainer.scaler.get_scale() < 2**24
    assert losses[-1] < losses[0] / 2
