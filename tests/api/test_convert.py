from functools import partial

import h5py
import numpy as np
import pytest

import epitool
from epitool.genome import dna
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store
from tests.support import (
    expect_error,
    generate_dna,
    get_log_codes,
    get_log_message,
    read_directory,
    to_columns,
    to_one_hot,
    write_pairs,
    write_speid,
)

ROW = ["chr1", 10, 20, "chr1", 50, 60, 1]
SHORT_GENOME = ">1\n" + "ACGTT" * 13


@pytest.fixture
def sequences():
    """Enhancers, promoters and labels, with repeats, N, and as little CG as a vertebrate has."""
    rng = np.random.default_rng(0)
    enhancers = generate_dna(rng, 40, 300)
    promoters = generate_dna(rng, 7, 200)
    enhancers[:, :-1][
        (enhancers[:, :-1] == 2) & (enhancers[:, 1:] == 4) & (rng.random((40, 299)) < 0.8)
    ] = 8
    enhancers[3, 5:9] = 0
    return (
        enhancers[rng.integers(40, size=90)],
        promoters[rng.integers(7, size=90)],
        np.arange(90) % 2,
    )


def write_hdf5(sequences, **options):
    return {"path": write_speid("all.h5", {"x": sequences}, **options)}


def write_per_cell_hdf5(sequences):
    with h5py.File("x.h5", "w") as file:
        for role, codes in zip(("enhancers", "promoters"), sequences):
            file[f"X_{role}_train"] = to_one_hot(codes).transpose(0, 2, 1).astype("f4")
            file[f"X_{role}_train_aug"] = np.zeros((500, codes.shape[1], 4))
        file["y_train"] = sequences[2][:, None]
    return {"path": "x.h5"}


def write_npy(sequences):
    for role, codes in zip(("enhancers", "promoters"), sequences):
        np.save(f"x_{role}.npy", to_one_hot(codes).transpose(0, 2, 1).astype(bool))
    np.save("x_labels.npy", sequences[2])
    return {"path": "x_promoters.npy"}


def write_fasta(sequences):
    for name, codes in zip("ep", sequences):
        with open(f"{name}.fa", "w") as file:
            file.writelines(f">same name\n{dna.decode(row).lower()}\n" for row in codes)
    with open("y.txt", "w") as file:
        file.writelines(f"{['FALSE', '1.0'][label]}\n" for label in sequences[2])
    return {"enhancers": "e.fa", "promoters": "p.fa", "labels": "y.txt", "cells": ["x"]}


@pytest.mark.parametrize(
    "write",
    [
        write_hdf5,
        partial(write_hdf5, compression="gzip"),
        write_per_cell_hdf5,
        write_npy,
        write_fasta,
    ],
)
def test_convert_reads_each_sequence_format(sequences, write):
    [row] = epitool.convert(**write(sequences))
    pairs = read_pairs(Store().get(CELLS, "x"), sequence=True)
    assert row["promoters"] == 7
    assert np.array_equal(pairs.label, sequences[2])
    for anchor, codes in zip(pairs.anchors, sequences):
        assert np.array_equal(anchor.sequence[anchor.index], codes)


def test_convert_rejects_contradicted_channel_order(sequences, tmp_path):
    source = write_hdf5(sequences, order="ACGT")
    with expect_error("channel_order_mismatch", "channel_order", "ACGT"):
        epitool.convert(**source)
    assert not (tmp_path / "epitool.zarr").exists()
    epitool.convert(**source, channel_order="ACGT")
    assert dna.decode(sequences[0][0]) in next(epitool.export_sequences("enhancer"))


@pytest.mark.parametrize(
    ("name", "content", "code", "value"),
    [
        ("ylabels", np.full(90, 2), "invalid_cell", "0 or 1"),
        ("ylabels", np.ones(3), "length_mismatch", "3 labels"),
        ("ylabels", None, "missing_dataset", "ylabels"),
        ("y_X_promoters", np.ones((90, 5, 9)), "invalid_shape", "(90, 5, 9)"),
        ("y_X_promoters", (90, 4, 10**9), "limit_exceeded", "1,000,000,000"),
    ],
)
def test_convert_stores_nothing_if_one_cell_line_is_invalid(
    sequences, store, name, content, code, value
):
    with h5py.File(write_speid("all.h5", {"x": sequences, "y": sequences}), "a") as file:
        del file[name]
        if isinstance(content, tuple):
            file.create_dataset(name, shape=content, dtype="f8")
        elif content is not None:
            file[name] = content
    before = read_directory(store)
    with expect_error(code, value):
        epitool.convert("all.h5")
    assert read_directory(store) == before


def test_convert_rejects_truncated_hdf5(sequences, tmp_path):
    path = tmp_path / write_hdf5(sequences)["path"]
    path.write_bytes(path.read_bytes()[:-999])
    with expect_error("corrupt_file", "all.h5", "truncated"):
        epitool.convert(path)


def test_convert_rejects_pandas_hdf5():
    with h5py.File("training.h5", "w") as file:
        file.create_group("training").attrs["pandas_type"] = "frame"
    with expect_error("wrong_file_type", "training.csv.gz"):
        epitool.convert("training.h5")


def test_convert_rejects_pickled_npy(sequences):
    source = write_npy(sequences)
    np.save("x_labels.npy", np.array([None] * 90))
    with expect_error("corrupt_file", "x_labels.npy", "numeric array"):
        epitool.convert(**source)


def test_convert_cache_key_covers_content_and_options(caplog, tmp_path):
    def is_cache_miss(**options):
        caplog.clear()
        epitool.convert("x.tsv", **options)
        return "cache_hit" not in get_log_codes(caplog)

    write_pairs("x.tsv", [ROW])
    assert is_cache_miss() and not is_cache_miss()
    before = read_directory(tmp_path / "epitool.zarr")
    with expect_error("name_conflict", "replace"):
        is_cache_miss(null_genome=True)
    assert read_directory(tmp_path / "epitool.zarr") == before
    (tmp_path / "x.tsv").write_text("# the same pairs\n" + (tmp_path / "x.tsv").read_text())
    assert is_cache_miss()
    assert is_cache_miss(null_genome=True, replace=True)
    assert is_cache_miss(null_genome=True, seed=1, replace=True)
    write_pairs("x.tsv", [[*ROW[:6], 0]])
    assert is_cache_miss(null_genome=True, seed=1, replace=True)


def test_convert_pads_windows_at_contig_ends(tmp_path, caplog):
    (tmp_path / "g.fa").write_text(SHORT_GENOME)
    epitool.convert(
        write_pairs("x.tsv", [ROW]), genome="g.fa", enhancer_length=34, promoter_length=4
    )
    assert next(epitool.export_sequences("enhancer")).split()[-1] == "NN" + ("ACGTT" * 7)[:32]
    assert "1 enhancer" in get_log_message(caplog, "windows_padded")
    assert "chr1 as 1" in get_log_message(caplog, "contig_alias")


@pytest.mark.parametrize(
    ("row", "options", "code", "value"),
    [
        (["chr1", 10, 20, "chr1", 60, 70, 1], {"genome": "g.fa"}, "contig_bounds_exceeded", "chr1"),
        (["chr2", 10, 20, "chr2", 50, 60, 1], {"genome": "g.fa"}, "missing_contig", "chromosomes"),
        (
            ["chr21", 10, 20, "chr21", 48_000_000, 48_000_100, 1],
            {"assembly": "GRCh38"},
            "contig_bounds_exceeded",
            "chr21",
        ),
        (ROW, {"chromosomes": "chr9"}, "no_usable_rows", "chr9"),
        (ROW, {"enhancer_length": 10**9}, "out_of_range", "enhancer_length"),
    ],
)
def test_convert_rejects_options_that_contradict_pairs(tmp_path, row, options, code, value):
    (tmp_path / "g.fa").write_text(SHORT_GENOME)
    with expect_error(code, value):
        epitool.convert(write_pairs("y.tsv", [row]), **options)


def test_convert_names_cell_from_option_content_or_filename():
    write_pairs("x.y.tsv", [[*ROW, "K562|chr1:10-20"]], ["label", "enhancer_name"])
    write_pairs("both.tsv", [[*ROW, "p"], [*ROW, "q"]], ["label", "cell"])
    results = [
        epitool.convert("x.y.tsv", cells=["mine"]),
        epitool.convert("x.y.tsv"),
        epitool.convert(write_pairs("z.v2.tsv", [ROW[:6]], [])),
        epitool.convert("both.tsv"),
    ]
    assert [row["cell"] for rows in results for row in rows] == ["mine", "K562", "z", "p", "q"]
    assert results[2][0]["positives"] is None


def test_convert_imports_only_requested_non_label_columns():
    write_pairs("x.tsv", [[*ROW, 2.5, 7]], ["label", "activity", "interactions_in_window"])
    assert epitool.convert("x.tsv")[0]["features"] == 0
    for column, code in [
        ("interactions_in_window", "label_derived_column"),
        ("label", "label_derived_column"),
        ("enhancer_start", "metadata_column"),
    ]:
        with expect_error(code, column):
            epitool.convert("x.tsv", feature_columns=[column], replace=True)
    epitool.convert("x.tsv", feature_columns=["activity"], replace=True)
    assert to_columns(epitool.export_features())["activity"].tolist() == [2.5]
