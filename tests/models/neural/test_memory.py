"""Allocation failures in PyTorch are reported as UserErrors."""

import errno

import numpy as np
import pytest
import torch

import epitool
from epitool.cli.app import run_command_line
from epitool.models.neural import word2vec
from epitool.models.neural.hardware import translate_memory_errors
from epitool.models.neural.inference import NetworkScorer
from epitool.models.neural.training_step import Trainer
from tests.support import TINY_OPTIONS, expect_error, train_tiny


def exceed_address_space(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("error", "memory_type"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "GPU"),
        (RuntimeError("CUDA error: out of memory"), "GPU"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU"),
        (RuntimeError("MPS backend out of memory"), "GPU"),
        (RuntimeError("std::bad_alloc"), "CPU"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "CPU"),
    ],
)
def test_translate_memory_errors_names_memory_type(error, memory_type):
    with (
        expect_error("out_of_memory", f"{memory_type} memory") as raised,
        translate_memory_errors(),
    ):
        raise error
    assert raised.value.__cause__ is error


@pytest.mark.parametrize("error", [RuntimeError("size mismatch"), OSError(errno.ENOSPC, "full")])
def test_translate_memory_errors_propagates_other_errors(error):
    with pytest.raises(type(error)) as raised, translate_memory_errors():
        raise error
    assert raised.value is error


def test_train_command_reports_allocation_failure(store, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "step", exceed_address_space)
    assert run_command_line(["train", "--cell=a", *TINY_OPTIONS]) == 1
    stderr = capsys.readouterr().err
    assert all(text in stderr for text in ("[out_of_memory]", "CPU", "--batch-size"))


def test_train_vectors_reports_allocation_failure(monkeypatch):
    monkeypatch.setattr(word2vec, "update_vectors", exceed_address_space)
    sentences = [np.arange(2000)]
    with expect_error("out_of_memory", "CPU"):
        word2vec.train_vectors(
            lambda: sentences, vocabulary_size=2000, dimensions=2, window=1, min_count=1, seed=0
        )


@pytest.mark.parametrize(
    ("owner", "method"), [(torch.nn.Module, "to"), (NetworkScorer, "_fill_logits")]
)
def test_predict_reports_allocation_failure(store, monkeypatch, owner, method):
    [row] = train_tiny(store, "a")
    monkeypatch.setattr(owner, method, exceed_address_space)
    with expect_error("out_of_memory", "CPU") as raised:
        list(epitool.predict(row["run"]))
    assert raised.value.parameter is None, "the training sizes are no remedy here"
