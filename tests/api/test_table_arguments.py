"""Each table argument gives the same result for a text file, an in-memory table and Parquet."""

import itertools
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import epitool
from tests.support import expect_error, get_log_codes

FILE_NUMBERS = itertools.count()


def load_frame(path):
    separator = "," if Path(path).suffix == ".csv" else "\t"
    header = None if Path(path).suffix == ".bed" else 0
    return pd.read_csv(path, sep=separator, header=header)


def write_parquet(path):
    parquet_path = f"{next(FILE_NUMBERS)}.parquet"
    load_frame(path).rename(columns=str).to_parquet(parquet_path)
    return parquet_path


LOADERS = {
    "pandas": load_frame,
    "polars": lambda path: pl.from_pandas(load_frame(path)),
    "parquet": write_parquet,
}


@pytest.fixture(params=LOADERS)
def load(request):
    return LOADERS[request.param]


@pytest.fixture
def inputs(simulation_directory):
    """Cell line a's input files, by name."""
    return {
        "pairs": simulation_directory / "a.tsv",
        "peaks": simulation_directory / "a.ATAC.bed",
        "genes": simulation_directory / "a.genes.bed",
        "tracks": simulation_directory / "a.tracks.csv",
        "ctcf_sites": simulation_directory / "ctcf_sites.bed",
    }


def write_tsv(name, frame):
    frame.to_csv(name, sep="\t", index=False)
    return Path(name)


def get_track_paths(manifest_path):
    return {name: manifest_path.parent / file for name, file in load_frame(manifest_path).values}


def collect_rows(tables):
    rows = pa.concat_tables(tables).to_pylist()
    assert rows
    return rows


def test_convert_accepts_table(inputs, load):
    expected = epitool.convert(inputs["pairs"], cells="a", store="expected.zarr")
    assert epitool.convert(load(inputs["pairs"]), cells="a") == expected
    exported = collect_rows(epitool.export_pairs())
    assert exported == collect_rows(epitool.export_pairs(store="expected.zarr"))


def test_convert_caches_table_by_content(inputs, caplog):
    frame = load_frame(inputs["pairs"])
    epitool.convert(frame, cells="a")
    epitool.convert(pl.from_pandas(frame), cells="a")
    assert get_log_codes(caplog).count("cache_hit") == 1
    [row] = epitool.convert(frame[:-1], cells="a", replace=True)
    assert row["pairs"] == len(frame) - 1


def test_convert_accepts_list_of_tables(inputs):
    frame = load_frame(inputs["pairs"])
    rows = epitool.convert([frame, frame[:50]], cells=["a", "b"])
    assert [row["pairs"] for row in rows] == [len(frame), 50]


def test_convert_requires_cell_name_for_table(inputs):
    with expect_error("missing_cell_name", "`cells`"):
        epitool.convert(load_frame(inputs["pairs"]))


@pytest.mark.parametrize("labels", [pd.Series([1, 0, 1]), pl.DataFrame({"label": [1, 0, 1]})])
def test_convert_accepts_label_table(labels):
    Path("a.fa").write_text(">1\nACGT\n>2\nAAGT\n>3\nCCGT\n")
    [row] = epitool.convert(enhancers="a.fa", promoters="a.fa", labels=labels, cells="a")
    assert (row["pairs"], row["positives"]) == (3, 2)


def test_pairs_accepts_tables(inputs, load):
    pairs = load_frame(inputs["pairs"])
    paths = {
        "enhancers": inputs["peaks"],
        "promoters": inputs["genes"],
        "loops": write_tsv("loops.tsv", pairs[pairs["label"] == 1]),
    }
    tables = {name: load(path) for name, path in paths.items()}
    assert collect_rows(epitool.pairs(**tables)) == collect_rows(epitool.pairs(**paths))


def test_link_accepts_tables(inputs, load):
    peaks = load_frame(inputs["peaks"])
    variants = pd.DataFrame({"chrom": peaks[0], "pos": peaks[1] + 5})
    paths = {name: inputs[name] for name in ("peaks", "genes", "ctcf_sites")}
    paths["variants"] = write_tsv("variants.tsv", variants)
    tables = {name: load(path) for name, path in paths.items()}
    track_paths = get_track_paths(inputs["tracks"])
    tracks = {name: load(path) for name, path in track_paths.items()}
    expected = collect_rows(epitool.link(tracks=inputs["tracks"], **paths))
    assert collect_rows(epitool.link(tracks=tracks, **tables)) == expected


def test_predict_accepts_tables(inputs, load):
    track_paths = get_track_paths(inputs["tracks"])
    manifest = pd.DataFrame({"name": list(track_paths), "filename": list(track_paths.values())})
    paths = {
        "pairs": inputs["pairs"],
        "tracks": write_tsv("tracks.tsv", manifest),
        "ctcf_sites": inputs["ctcf_sites"],
    }
    tables = {name: load(path) for name, path in paths.items()}
    expected = collect_rows(epitool.predict("contact", **paths))
    assert collect_rows(epitool.predict("contact", **tables)) == expected


def test_predict_accepts_result_of_pairs(inputs):
    candidates = epitool.pairs(inputs["peaks"], inputs["genes"])
    sample = {name: inputs[name] for name in ("tracks", "ctcf_sites")}
    scored = collect_rows(epitool.predict("contact", candidates, **sample))
    assert len(scored) == len(collect_rows(epitool.pairs(inputs["peaks"], inputs["genes"])))


def test_compute_features_accepts_tables(inputs, load):
    symbols = load_frame(inputs["genes"])[3]
    classes = pd.DataFrame({"TargetGene": symbols, "is_ubiquitous_uniform": symbols.index % 2 == 0})
    paths = {"genes": inputs["genes"], "gene_classes": write_tsv("classes.tsv", classes)}
    track_paths = get_track_paths(inputs["tracks"]) | {"ATAC": inputs["peaks"]}
    features = []
    for store, convert in (("paths.zarr", Path), ("tables.zarr", load)):
        epitool.convert(inputs["pairs"], store=store)
        tables = {name: convert(path) for name, path in paths.items()}
        tracks = {name: convert(path) for name, path in track_paths.items()}
        epitool.compute_features("regulation", store=store, tracks=tracks, **tables)
        features.append(pa.concat_tables(epitool.export_features("regulation", store=store)))
    pd.testing.assert_frame_equal(*(table.to_pandas() for table in features))


def test_compute_features_caches_tables_by_content(inputs, caplog):
    epitool.convert(inputs["pairs"])
    for convert in (load_frame, LOADERS["polars"]):
        tracks = {name: convert(path) for name, path in get_track_paths(inputs["tracks"]).items()}
        epitool.compute_features("context", tracks=tracks, ctcf_sites=convert(inputs["ctcf_sites"]))
    assert get_log_codes(caplog).count("cache_hit") == 1


def test_predict_rereads_tracks_of_mapping(inputs):
    epitool.convert(inputs["pairs"])
    epitool.compute_features("epw", tracks=get_track_paths(inputs["tracks"]))
    [row] = epitool.train("targetfinder", trees=epitool.TreeSettings(trees=3))
    expected = collect_rows(epitool.predict(row["run"], inputs["pairs"], tracks=inputs["tracks"]))
    assert collect_rows(epitool.predict(row["run"], inputs["pairs"])) == expected


def test_split_accepts_table(inputs, load):
    epitool.convert(inputs["pairs"])
    pairs = load_frame(inputs["pairs"])
    path = write_tsv("folds.tsv", pairs.assign(fold=pairs.index % 3))
    expected = epitool.split("custom", table=path)
    assert epitool.split("custom", table=load(path), replace=True) == expected


def test_import_scores_accepts_tables(inputs, load):
    epitool.convert(inputs["pairs"])
    pairs = load_frame(inputs["pairs"])
    paths = {
        "path": write_tsv(
            "scores.tsv", pairs.assign(score=pairs.index % 7 / 7 + pairs["label"] / 3)
        ),
        "weights": write_tsv("weights.tsv", pairs.assign(weight=pairs.index % 2 + 1)),
    }
    tables = {name: load(path) for name, path in paths.items()}
    auprcs = [
        epitool.evaluate(epitool.import_scores(weight_column="weight", **arguments))[0]["auprc"]
        for arguments in (paths, tables)
    ]
    assert auprcs[0] == auprcs[1]


def test_write_report_accepts_gene_table(inputs):
    epitool.convert(inputs["pairs"])
    pairs = load_frame(inputs["pairs"])
    run = epitool.import_scores(pairs.assign(score=pairs.index % 7 + pairs["label"]))
    epitool.write_report([run], "path.html", genes=inputs["genes"])
    epitool.write_report([run], "table.html", genes=load_frame(inputs["genes"]))
    assert Path("table.html").read_text() == Path("path.html").read_text()
