import json
import os
import shutil
import time

import numpy as np
import pytest
import xarray
import zarr

import epitool
from epitool.store import arrays, input_digests
from epitool.store.entry import STORE_FORMAT
from epitool.store.records import CELLS, RESULTS, ResultRecord
from epitool.store.store import Store
from tests.support import expect_error, read_directory, to_columns, write_pairs

VALUES = np.arange(6000).reshape(2000, 3)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 2400)
    store = Store(tmp_path / "s", may_create=True)
    with store.stage_entry(RESULTS, "x") as staged:
        staged.write_array("values", VALUES)
        staged.write_blocks("streamed", np.array_split(VALUES, 13))
        staged.write_array("text", np.array(["é", "", "a\tb"], object))
        (staged.directory / "weights").write_bytes(b"0123")
        return store.publish(staged.finalize("key", ResultRecord(0.25)))


def test_entry_is_readable_as_plain_zarr(entry):
    group = zarr.open_group(entry.directory.parent.parent, mode="r")[
        f"results/{entry.directory.name}"
    ]
    assert np.array_equal(group["values"][:], VALUES)
    assert np.array_equal(entry.read_array("streamed"), VALUES)
    assert entry.read_array("text").tolist() == ["é", "", "a\tb"]
    assert entry.array_digests["values"] == entry.array_digests["streamed"]
    codecs = json.loads((entry.directory / "values/zarr.json").read_text())["codecs"]
    assert [codec["name"] for codec in codecs] == ["bytes", "blosc", "crc32c"]


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


CORRUPTIONS = {
    "flipped": flip_bit,
    "deleted": os.remove,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "swapped": lambda path: shutil.copy(next(path.parent.rglob("c.0.0")), path),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file", ["values/c.3.0", "values/zarr.json", "weights", "zarr.json"])
def test_corruption_error_names_file(tmp_path, entry, corruption, file):
    CORRUPTIONS[corruption](entry.directory / file)
    with expect_error("corrupt_entry", f"{entry.directory.name}/{file.split('/')[0]}"):
        reopened = Store(tmp_path / "s").get(RESULTS, "x")
        reopened.get_verified_directory()
        reopened.read_array("values")
    with expect_error("corrupt_entry", entry.directory.name):
        epitool.info(store=tmp_path / "s", verify=True)
    epitool.remove(entry.directory.name, store=tmp_path / "s")
    assert epitool.info(store=tmp_path / "s", verify=True) == []


def test_interrupted_replacement_keeps_previous_entry(tmp_path, entry):
    entry.directory.rename(entry.directory.with_suffix(".previous"))
    assert np.array_equal(
        Store(tmp_path / "s").list_entries(RESULTS)[0].read_array("values"), VALUES
    )


def test_invalid_store_path_is_not_modified(tmp_path):
    table = write_pairs(tmp_path / "x.tsv", [["chr1", 1, 2, "chr1", 9, 10, 1]])
    zarr.open_group(tmp_path / "foreign", mode="w")
    epitool.convert(table, store=tmp_path / "newer")
    root = tmp_path / "newer/zarr.json"
    root.write_text(
        root.read_text().replace(f'"epitool_format": {STORE_FORMAT}', '"epitool_format": 99')
    )
    before = read_directory(tmp_path)
    for path, code in (
        (".", "not_a_store"),
        ("x.tsv", "not_a_store"),
        ("foreign", "not_a_store"),
        ("newer", "unsupported_version"),
    ):
        with expect_error(code):
            epitool.convert(table, store=path)
    with expect_error("store_not_found", "mistyped"):
        epitool.info(store="mistyped")
    assert read_directory(tmp_path) == before
    assert not (tmp_path / "mistyped").exists()


def test_read_only_store_allows_only_reads(tmp_path, simulation_directory):
    epitool.convert(simulation_directory / "a.tsv")
    (tmp_path / "epitool.zarr").chmod(0o555)
    before = read_directory(tmp_path)
    assert epitool.overlap()[0]["a"] > 0
    assert epitool.audit(split="random")[0]["status"] == "leak"
    with expect_error("read_only_store"):
        epitool.convert(simulation_directory / "b.tsv")
    assert read_directory(tmp_path) == before


def test_entry_names_map_to_distinct_safe_directories(tmp_path):
    names = ["CD4+/CD8", "..", "<b>", "k562", "K562", "=1+1", "é" * 200]
    for index, name in enumerate(names):
        epitool.convert(
            write_pairs("x.tsv", [["chr1", index, 20, "chr1", 90, 100, 1]]), cells=[name]
        )
    assert [
        to_columns(epitool.export_pairs(cells=[name]))["enhancer_start"][0] for name in names
    ] == list(range(7))
    assert (
        len({path.name.lower() for path in (tmp_path / "epitool.zarr/cells").iterdir()})
        == len(names) + 1
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epitool.zarr", "x.tsv"]


def test_digest_cache_detects_change_with_same_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr(input_digests, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(input_digests, "_MIN_AGE_SECONDS", -1)
    path = tmp_path / "input"
    digests = input_digests.InputDigestCache(tmp_path / "cache")
    path.write_text("one")
    first = digests.get_digest(path)
    status = path.stat()
    digests.flush()
    with monkeypatch.context() as patched:
        patched.delattr(input_digests, "compute_file_digest")
        assert digests.get_digest(path) == first
    time.sleep(0.02)
    path.write_text("two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.get_digest(path) != first


def test_xarray_opens_cell_line(store):
    cell = Store().get(CELLS, "a")
    reopened = xarray.open_zarr(store, group=f"cells/{cell.directory.name}", consolidated=False)
    assert (
        reopened.label.dims == ("pair",) and int(reopened.label.sum()) == cell.record.positive_count
    )
    window = reopened.enhancer_sequence.isel(enhancer=int(reopened.enhancer_index[0]))
    assert window.sizes == {"enhancer_position": 600}
    bases = dict(zip(window.attrs["flag_masks"], window.attrs["flag_meanings"].split()))
    fasta = next(epitool.export_sequences("enhancer", cells=["a"]))
    assert "".join(bases[code] for code in window.values) == fasta.split()[-1]


@pytest.mark.parametrize(
    ("values", "codec"),
    [
        (np.arange(12, dtype=np.int32), "blosc"),
        (np.arange(12).reshape(4, 3), "blosc"),
        (np.linspace(0, 1, 12), "blosc"),
        (np.ones((4, 3), np.float32), "zstd"),
        (np.ones((4, 3), np.uint8), "zstd"),
        (np.array(["a", "b"], object), "zstd"),
    ],
)
def test_create_array_chooses_codec_by_type(tmp_path, values, codec):
    arrays.create_array(tmp_path / "array", values, arrays.ArrayLayout())
    assert json.loads((tmp_path / "array/zarr.json").read_text())["codecs"][1]["name"] == codec
    assert np.array_equal(arrays.read_array(tmp_path / "array"), values)
