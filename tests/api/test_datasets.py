"""PairDataset, load_features and load_torch_module."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import epitool
from epitool.genome import dna
from epitool.models.neural.layers import ConvReluMaxPool, WideDense
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store
from tests.support import NETWORKS, build_planted_store, expect_error, to_columns, train_tiny


@pytest.fixture(scope="module")
def planted_store(tmp_path_factory):
    return build_planted_store(tmp_path_factory.mktemp("planted"), {"a": 300, "b": 90})


def to_codes(one_hot):
    return dna.pack_one_hot(one_hot.numpy()[None], "ACGT")[0]


@pytest.mark.parametrize("model", NETWORKS)
def test_dataset_and_module_reproduce_run_scores(planted_store, model):
    network = {"precision": "fp32", "learning_rate": 1e-2, "epochs": 2, "batch_size": 30}
    [row] = train_tiny(planted_store, "a", model, network=network | {"augment_epochs": 0}, fold=1)
    expected = to_columns(epitool.export_scores(row["run"], store=planted_store))
    dataset = epitool.PairDataset(["a"], "chromosome", 1, "test", store=planted_store)
    module = epitool.load_torch_module(row["run"], store=planted_store)
    with torch.no_grad():
        logits = torch.cat([module(*batch[:2]) for batch in DataLoader(dataset, 16)])
    assert np.ptp(expected["score"]) > 1e-3
    assert logits.sigmoid().numpy() == pytest.approx(expected["score"], abs=1e-4)
    assert dataset.labels.tolist() == expected["label"].tolist()
    assert not any(isinstance(layer, ConvReluMaxPool | WideDense) for layer in module.modules())

    enhancer, promoter, _ = dataset[0]
    enhancer = enhancer[None].requires_grad_()
    module(enhancer, promoter[None]).sum().backward()
    assert enhancer.grad.abs().sum() > 0


def test_load_torch_module_selects_fold_of_run_or_file(planted_store):
    [row] = train_tiny(planted_store, "b", fold="all", network={"precision": "fp32"})
    epitool.export_model(row["run"], "model.epitool", store=planted_store)
    scores = to_columns(epitool.export_scores(row["run"], store=planted_store))["score"]
    dataset = epitool.PairDataset("b", fold=3, subset="test", store=planted_store)
    enhancer, promoter, _ = next(iter(DataLoader(dataset, len(dataset))))
    for source in row["run"], "model.epitool":
        module = epitool.load_torch_module(source, 3, store=planted_store)
        actual = module(enhancer, promoter).sigmoid().detach().numpy()
        assert actual == pytest.approx(scores[dataset.rows], abs=1e-5)
    with expect_error("invalid_choice", 7):
        epitool.load_torch_module(row["run"], 7, store=planted_store)
    with expect_error("unsupported_model", "regulation"):
        epitool.load_torch_module("regulation")


def test_subsets_partition_pairs_and_serve_stored_windows(store):
    subsets = [epitool.PairDataset(["a", "b"], fold=2, subset=name) for name in ("train", "test")]
    pairs = {name: read_pairs(Store().get(CELLS, name), sequence=True) for name in "ab"}
    items = [item for dataset in subsets for item in zip(dataset.cells, dataset.rows.tolist())]
    assert sorted(items) == [(name, row) for name in "ab" for row in range(len(pairs[name]))]
    for dataset in subsets:
        for index in 0, len(dataset) // 2, -1:
            *windows, label = dataset[index]
            pair = pairs[dataset.cells[index]][[dataset.rows[index]]]
            assert label == pair.label[0] and label.dtype == torch.float32
            for window, anchor in zip(windows, pair.anchors):
                assert window.shape == (4, anchor.length) and window.dtype == torch.float32
                assert np.array_equal(to_codes(window), anchor.sequence[anchor.index[0]])
    for anchor in subsets[0]._anchors:
        assert len(anchor.codes) == len(anchor.codes.unique(dim=0)) < len(subsets[0])


@pytest.mark.parametrize("mode", ["rotate", "shift"])
def test_augmented_dataset_is_balanced_and_has_only_training_pairs(store, mode):
    dataset = epitool.PairDataset("a", augment_mode=mode, reverse_complement=True)
    assert dataset.labels.mean() == 0.5
    assert set(dataset.rows) == set(epitool.PairDataset("a").rows)
    enhancers = read_pairs(Store().get(CELLS, "a"), sequence=True).enhancer
    for index in range(40):
        shift, strand = dataset._augmentation[index].tolist()
        element = enhancers.index[dataset.rows[index]]
        left, right = np.split(enhancers.flank[element], 2)
        expected = np.roll(enhancers.sequence[element], -shift)
        if mode == "shift":
            expected = np.r_[left, enhancers.sequence[element], right][200 + shift :][:600]
        expected = expected if strand == 1 else dna.reverse_complement(expected)
        assert np.array_equal(to_codes(dataset[index][0]), expected)


def test_batches_equal_stacked_items(planted_store):
    dataset = epitool.PairDataset("b", store=planted_store)
    expected = [torch.stack(column) for column in zip(*(dataset[index] for index in range(5)))]
    for loader in (
        DataLoader(dataset, 5),
        DataLoader(ConcatDataset([dataset, dataset]), 5),
        DataLoader(dataset, 5, collate_fn=lambda items: default_collate(list(items))),
    ):
        torch.testing.assert_close(list(next(iter(loader))), expected)


def test_data_loader_workers_yield_same_batches(planted_store):
    dataset = epitool.PairDataset("b", store=planted_store)
    expected = list(DataLoader(dataset, 32))
    actual = list(DataLoader(dataset, 32, num_workers=1, multiprocessing_context="spawn"))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"subset": "validation"}, "invalid_choice"),
        ({"fold": "all"}, "invalid_choice"),
        ({"fold": 9}, "invalid_choice"),
        ({"subset": "test", "augment_mode": "rotate"}, "conflicting_options"),
        ({"reverse_complement": True}, "conflicting_options"),
    ],
)
def test_dataset_rejects_invalid_options(planted_store, options, code):
    with expect_error(code):
        epitool.PairDataset(store=planted_store, **options)


def test_load_features_reproduces_estimator_run(store):
    estimator = LogisticRegression(max_iter=500)
    values, labels, folds = epitool.load_features("epw", cells=["a"], split="chromosome")
    expected = cross_val_predict(estimator, values, labels, cv=folds, method="predict_proba")
    [row] = epitool.train(estimator, epitool.Training("a", features="epw"))
    scores = to_columns(epitool.export_scores(row["run"]))
    assert scores["score"] == pytest.approx(expected[:, 1], abs=1e-3)
    assert np.array_equal(scores["label"], labels)
    with expect_error("missing_features", "eep"):
        epitool.load_features("eep")
