"""A user's module or classifier as the model of `train`."""

import pickle
import runpy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import epitool
from epitool import NetworkSettings, Training
from epitool.models.neural import training_loop
from epitool.models.user_model import resolve_user_model
from examples.motif_network import MotifNetwork
from tests.models.neural.helpers import REQUIRES_CUDA
from tests.support import (
    ROOT,
    build_planted_store,
    expect_error,
    get_log_codes,
    read_directory,
    to_columns,
)

SOURCE = """
import torch
from torch import nn

SCALE = 1.0

def activate(values):
    return values.relu()

class Net(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.convolution = nn.Conv1d(4, 3, width)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(3, 1)

    def forward(self, enhancer, promoter):
        from user_helper import get_offset
        features = self.convolution(enhancer).amax(2) + self.convolution(promoter).amax(2)
        return SCALE * self.output(self.dropout(activate(features))).squeeze(1) + get_offset()

def create():
    return Net()
"""
HELPER_SOURCE = "import functools\n@functools.cache\ndef get_offset():\n    return 0.0\n"


class SharedBranchNetwork(nn.Module):
    """Has tied weights and a lazy layer."""

    def __init__(self, reduce_output=lambda logits: logits[:, 0]):
        super().__init__()
        self.enhancer_branch = self.promoter_branch = nn.Conv1d(4, 3, 5)
        self.output = nn.LazyLinear(2)
        self.reduce_output = reduce_output

    def forward(self, enhancer, promoter):
        features = [self.enhancer_branch(enhancer).amax(2), self.promoter_branch(promoter).amax(2)]
        return self.reduce_output(self.output(torch.cat(features, 1)))


@pytest.fixture
def planted_store(tmp_path):
    return build_planted_store(tmp_path, {"a": 150, "b": 150}).rename("epitool.zarr")


@pytest.fixture
def write_user_module(monkeypatch, tmp_path):
    """Write user_net.py and its helper."""

    def write(source=SOURCE, helper_source=HELPER_SOURCE):
        Path("user_net.py").write_text(source)
        Path("user_helper.py").write_text(helper_source)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    for name in "user_net", "user_helper":
        sys.modules.pop(name, None)


def train_module(model, cell="a", protocol="single", network=(), **training):
    settings = NetworkSettings(**{"epochs": 1} | dict(network))
    return epitool.train(model, Training(cell, **training), protocol=protocol, network=settings)


def read_scores(run):
    return to_columns(epitool.export_scores(run))["score"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)])
def test_network_example_learns_planted_rule_and_passes_audit(tmp_path, device):
    build_planted_store(tmp_path, {"a": 1500}).rename("epitool.zarr")
    network = {"epochs": 8, "learning_rate": 1e-2, "device": device}
    [row] = train_module("examples.motif_network:MotifNetwork", network=network, fold="all")
    assert (row["run"], row["model"]) == ("motifnetwork-a", "module") and row["auroc"] > 0.95
    [verdict] = epitool.audit(row["run"])
    assert (verdict["status"], verdict["skill"]) == ("clean", "beats baselines")


def test_estimator_example_passes_audit_and_stores_no_model(store):
    [row] = epitool.train("examples.random_forest:create_classifier", Training("a"))
    assert row["run"] == "randomforestclassifier-a-epw" and row["auroc"] > 0.6
    [verdict] = epitool.audit(row["run"])
    assert verdict["status"] == "clean" and verdict["learned_auprc"] > verdict["chance"]
    assert not any(b"random_forest" in content for content in read_directory(store).values())
    for apply_run in (
        partial(epitool.predict, row["run"]),
        partial(epitool.evaluate, [row["run"]], cells="b"),
        partial(epitool.export_model, row["run"], "model.epitool"),
    ):
        with expect_error("scores_only_run", row["run"]):
            apply_run()


@pytest.mark.parametrize("name", ["motif_network.py", "random_forest.py"])
def test_example_has_fewer_than_40_lines(name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 40


def test_report_includes_user_models(store):
    rows = train_module(MotifNetwork) + epitool.train(RidgeClassifier(), Training("a", fold=0))
    epitool.write_report(output="report.html")
    assert all(row["run"] in Path("report.html").read_text() for row in rows)


@pytest.mark.parametrize("protocol", ["pretrain-others", "transfer", "pooled"])
def test_module_supports_protocols_repeats_and_mixed_precision(planted_store, protocol):
    network = {"precision": "bf16", "augment_epochs": 1}
    if protocol != "pooled":
        network["pretrain_epochs"] = 1
    cells = ("a", "b") if protocol == "pooled" else "a"
    runs = {row["run"] for row in train_module(MotifNetwork, cells, protocol, network, repeats=2)}
    first, second = map(read_scores, runs)
    assert not np.allclose(first, second) and len(np.unique(first)) == len(first)


def test_interrupted_module_fit_resumes(planted_store, monkeypatch, caplog):
    save = training_loop.save_checkpoint

    def save_then_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    [row] = train_module(SharedBranchNetwork, network={"epochs": 3})
    expected = read_scores(row["run"])
    epitool.remove(row["run"], kind="run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_loop, "is_checkpoint_due", lambda *_: True)
        patch.setattr(training_loop, "save_checkpoint", save_then_interrupt)
        train_module(SharedBranchNetwork, network={"epochs": 3})
    [row] = train_module(SharedBranchNetwork, network={"epochs": 3})
    assert "training_resumed" in get_log_codes(caplog)
    assert np.array_equal(read_scores(row["run"]), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 1.0", "SCALE = 2.0"),
        ("values.relu()", "values.tanh()"),
        ("width=5", "width=7"),
        ("Dropout(0.1)", "Dropout(0.2)"),
        (".amax(2) + ", ".amax(2) * "),
        ("return 0.0", "return 1.0"),
    ],
)
def test_editing_source_invalidates_cache(planted_store, write_user_module, caplog, old, new):
    write_user_module()
    [first] = train_module("user_net:create")
    assert train_module("user_net:create")[0]["run"] == first["run"]
    write_user_module(SOURCE.replace(old, new), HELPER_SOURCE.replace(old, new))
    [second] = train_module("user_net:create")
    assert second["run"] == first["run"] + "-2"
    assert not np.allclose(read_scores(first["run"]), read_scores(second["run"]))


def test_digest_is_equal_in_another_process(write_user_module):
    write_user_module()
    paths = "user_net:create", "examples.random_forest:create_classifier"
    code = (
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from epitool.models.user_model import resolve_user_model\n"
        f"print(*(resolve_user_model(path).digest for path in {paths}))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == [resolve_user_model(path).digest for path in paths]


def test_digest_covers_closures_partials_files_and_estimator_parameters():
    def create_from_file():
        return MotifNetwork(int(Path("size.txt").read_text()))

    def compute_digests(size):
        Path("size.txt").write_text(str(size))
        models = [
            partial(MotifNetwork, size),
            partial(SharedBranchNetwork, lambda logits: size * logits[:, 0]),
            create_from_file,
            LogisticRegression(C=size),
        ]
        return [resolve_user_model(model).digest for model in models]

    assert compute_digests(2) == compute_digests(2)
    assert len({*compute_digests(2), *compute_digests(3)}) == 8


def test_model_with_unreadable_state_is_never_cached(caplog):
    lock = threading.Lock()

    def create_model():
        with lock:
            return LogisticRegression()

    assert resolve_user_model(create_model).digest != resolve_user_model(create_model).digest
    assert "model_not_cached" in get_log_codes(caplog)


def test_pickled_model_carries_its_code(write_user_module):
    write_user_module()
    payload = pickle.dumps(resolve_user_model("user_net:create"))
    write_user_module(SOURCE.replace("width=5", "width=7"))
    assert resolve_user_model("user_net:create").factory().convolution.kernel_size == (7,)
    assert pickle.loads(payload).factory().convolution.kernel_size == (5,)


def test_cluster_fits_user_models(store):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        for model, network in (MotifNetwork, {"epochs": 1}), (RidgeClassifier(), {}):
            scores = []
            for address in None, cluster.scheduler_address:
                training = Training("a", fold=0, cluster=address)
                [row] = epitool.train(model, training, network=NetworkSettings(**network))
                scores.append(read_scores(row["run"]))
                epitool.remove(row["run"], kind="run")
            assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_stored_module_requires_its_factory(planted_store, caplog):
    [row] = train_module(SharedBranchNetwork, fold="all")
    epitool.export_model(row["run"], "model.epitool")
    with expect_error("missing_factory"):
        epitool.load_torch_module("model.epitool")
    with expect_error("factory_mismatch", "MotifNetwork"):
        epitool.load_torch_module("model.epitool", model=MotifNetwork)
    caplog.clear()
    module = epitool.load_torch_module("model.epitool", model=SharedBranchNetwork)
    assert "factory_changed" not in get_log_codes(caplog)
    assert module.enhancer_branch.weight is module.promoter_branch.weight
    dataset = epitool.PairDataset("a", subset="test")
    enhancer, promoter, _ = dataset[0]
    score = module(enhancer[None], promoter[None]).sigmoid().item()
    assert score == pytest.approx(read_scores(row["run"])[dataset.rows[0]], abs=1e-5)


def test_module_instance_is_copied_with_warning(planted_store, caplog):
    module = MotifNetwork()
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    train_module(module)
    torch.testing.assert_close(module.state_dict(), weights)
    assert "untracked_weights" in get_log_codes(caplog)


def test_seed_sets_estimator_random_state(store):
    estimator = DecisionTreeClassifier(max_features=1, max_depth=4)
    rows = epitool.train(estimator, Training("a", fold=0, repeats=2))
    first, second = (read_scores(row["run"]) for row in rows)
    epitool.remove(rows[0]["run"], kind="run")
    [row] = epitool.train(estimator, Training("a", fold=0))
    assert np.array_equal(read_scores(row["run"]), first) and not np.array_equal(first, second)
    assert estimator.random_state is None


class OneColumnClassifier(DummyClassifier):
    def predict_proba(self, X):
        return super().predict_proba(X)[:, 1]


@pytest.mark.parametrize(
    ("model", "options", "code", "value"),
    [
        (partial(SharedBranchNetwork, lambda logits: logits), {}, "invalid_output_shape", "(3, 2)"),
        (
            partial(SharedBranchNetwork, lambda logits: (logits,)),
            {},
            "invalid_output_shape",
            "tuple",
        ),
        (partial(MotifNetwork, 4, 700), {}, "invalid_model", "(3, 4, 600)"),
        (MotifNetwork, {"network": NetworkSettings(kernels=4)}, "conflicting_options", "kernels"),
        (SharedBranchNetwork, {"protocol": "transfer"}, "invalid_model", "branches"),
        (OneColumnClassifier, {}, "invalid_output_shape", "predict_proba"),
        (LogisticRegression(C=-1), {}, "invalid_model", "LogisticRegression"),
        (nn.Linear, {}, "invalid_model", "no arguments"),
        (lambda: 3, {}, "invalid_model", "int"),
        ("module", {}, "invalid_choice", "package.module:factory"),
        ("models/net.py:create", {}, "invalid_choice", "package.module:factory"),
        ("absent_module:create", {}, "model_not_found", "absent_module"),
        ("examples.motif_network:absent", {}, "model_not_found", "absent"),
    ],
)
def test_invalid_model_is_rejected_before_any_fit(store, model, options, code, value):
    with expect_error(code, value):
        epitool.train(model, Training("a"), **options)
    assert not list(store.glob("models/*/zarr.json"))


def test_tutorial_script_gives_documented_results():
    results = runpy.run_path(str(ROOT / "examples/own_model_notebook.py"))
    assert results["first"]["auprc"] > 0.95
    assert results["tuned"]["auprc"] > results["scratch"]["auprc"] + 0.2
    assert epitool.audit(results["leaky"]["run"])[0]["status"] == "leak"
    assert results["scored"]["delta"].item() < 0 and Path("effects.png").exists()
