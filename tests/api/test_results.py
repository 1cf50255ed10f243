"""What every public function shares: its results' conversions, and its arguments' forms."""

import inspect
import subprocess
import sys
from typing import get_type_hints

import pyarrow as pa
import pytest

import epitool
from epitool.formats import rows as row_types
from epitool.settings import LINK_STYLES
from tests.support import expect_error, write_pairs

PAIR = ["1", 10, 20, "1", 50_000, 50_060]


@pytest.fixture
def run(store):
    return epitool.propensity(["distance"], epitool.Training(("a",)))[0]["run"]


@pytest.fixture
def stream_factories(run, simulation_directory):
    """For each function that returns tables, a function that calls it."""
    peaks = simulation_directory / "a.ATAC.bed"
    genes = simulation_directory / "a.genes.bed"
    return {
        "link": lambda: epitool.link(peaks, genes, model="abc"),
        "pairs": lambda: epitool.pairs(peaks, genes),
        "predict": lambda: epitool.predict(run, cells=["a", "b"]),
        "export_pairs": lambda: epitool.export_pairs(split="random", names=True),
        "export_scores": lambda: epitool.export_scores(run, cells=["a", "b"]),
        "export_features": lambda: epitool.export_features("epw", cells=["a"]),
        "overlap_matches": lambda: epitool.overlap_matches(),
    }


def test_table_stream_conversions_equal_iteration(stream_factories):
    for name, create_stream in stream_factories.items():
        expected = pa.concat_tables(create_stream())
        assert len(expected), name
        assert create_stream().to_arrow().equals(expected), name
        assert pa.table(create_stream()).equals(expected), name
        frame = create_stream().to_pandas()
        assert frame.equals(expected.to_pandas()), name
        assert frame["enhancer_start"].dtype.kind == "i", name


def test_table_stream_converts_only_unread_tables(store):
    stream = epitool.export_pairs()
    first_table = next(stream)
    assert set(stream.to_pandas()["cell"]) == {"b", "c"}
    assert stream.to_arrow().equals(first_table.slice(0, 0))
    assert next(stream, None) is None


def test_table_stream_close_releases_store_entries(store):
    stream = epitool.export_pairs()
    with expect_error("entry_in_use"):
        epitool.remove("a")
    stream.close()
    assert list(stream) == []
    assert epitool.remove("a") == [{"kind": "cell line", "name": "a"}]


@pytest.mark.parametrize("style", LINK_STYLES)
def test_empty_link_result_has_the_schema(simulation_directory, style):
    files = simulation_directory / "a.ATAC.bed", simulation_directory / "a.genes.bed"
    empty = epitool.link(*files, model="abc", style=style, threshold=1).to_arrow()
    full = epitool.link(*files, model="abc", style=style).to_arrow()
    assert len(empty) < len(full)
    assert empty.schema == full.schema


def test_empty_pairs_result_has_the_schema(simulation_directory):
    files = simulation_directory / "a.ATAC.bed", simulation_directory / "a.genes.bed"
    empty = pa.table(epitool.pairs(*files, min_distance=10**9, max_distance=10**9))
    assert len(empty) == 0
    assert empty.schema == pa.table(epitool.pairs(*files)).schema


def test_predict_yields_integer_coordinates_and_other_text_verbatim(run):
    path = write_pairs("x.tsv", [["1", "1e+05", 100_100, *PAIR[3:], "0.50"]], ["activity"])
    [row] = next(epitool.predict(run, path)).to_pylist()
    assert list(row.values())[:7] == ["1", 100_000, 100_100, "1", 50_000, 50_060, "0.50"]


@pytest.mark.parametrize("convert", [pa.table, lambda stream: stream.to_arrow()])
def test_predict_conversion_infers_numeric_columns(run, convert):
    columns = {
        "label": (["1", "0"], [1, 0]),
        "activity": (["+2", "-1.5e3"], [2.0, -1500.0]),
        "reads": (["NA", "7"], [None, 7]),
        "barcode": (["007", "8"], ["007", "8"]),
        "identifier": (["1" * 20, "8"], ["1" * 20, "8"]),
        "remark": (["NA", "text"], ["NA", "text"]),
        "promoter_name": (["1", "2"], ["1", "2"]),
    }
    rows = [[*PAIR, *values] for values in zip(*(texts for texts, _ in columns.values()))]
    table = convert(epitool.predict(run, write_pairs("x.tsv", rows, list(columns))))
    assert table["enhancer_chrom"].to_pylist() == ["1", "1"]
    for name, (_, expected) in columns.items():
        assert table[name].to_pylist() == expected


def test_predict_validates_at_the_call(run):
    with expect_error("invalid_choice", "style"):
        epitool.predict(run, style="nonsense")
    with expect_error("file_not_found", "absent.tsv"):
        epitool.predict(run, "absent.tsv")


def test_rows_are_lists_that_match_their_declared_columns(run, simulation_directory):
    [context] = train_rows = epitool.train(
        "context", epitool.Training("a", fold=0), trees=epitool.TreeSettings(trees=2)
    )
    for row_type, rows in [
        (row_types.ScoreRow, train_rows),
        (row_types.ScoreRow, epitool.propensity("distance", epitool.Training("a"))),
        (row_types.ScoreRow, epitool.evaluate([run, context["run"]])),
        (row_types.ScoreRow, epitool.evaluate(context["run"], by="fold")),
        (row_types.ScoreRow, epitool.evaluate(run, by="promoter")),
        (row_types.AuditRow, epitool.audit(run)),
        (row_types.ContributionRow, epitool.explain(context["run"]).contributions),
        (row_types.ConvertRow, epitool.convert(simulation_directory / "a.tsv", cells="new")),
        (row_types.SplitRow, epitool.split()),
        (row_types.AugmentRow, epitool.augment(cells="a")),
        (row_types.InfoRow, epitool.info()),
        (row_types.InfoRow, epitool.info("regulation")),
        (row_types.ExportModelRow, epitool.export_model(context["run"], "x.epitool")),
        (row_types.RemoveRow, epitool.remove("new")),
    ]:
        frame = rows.to_pandas()
        assert isinstance(rows, list) and len(frame) == len(rows)
        assert set(frame.columns) <= set(get_type_hints(row_type))


def test_functions_that_return_rows_declare_row_lists():
    for name in filter(str.islower, epitool.__all__):
        annotation = str(inspect.signature(getattr(epitool, name)).return_annotation)
        assert not annotation.startswith("list["), name


@pytest.mark.parametrize(
    "call",
    [
        lambda cells, runs: epitool.info(cells=cells),
        lambda cells, runs: epitool.split(cells=cells),
        lambda cells, runs: epitool.augment(cells=cells),
        lambda cells, runs: epitool.audit(cells=cells),
        lambda cells, runs: epitool.overlap(cells=cells),
        lambda cells, runs: epitool.compute_features("pep-word", cells=cells),
        lambda cells, runs: epitool.propensity("distance", epitool.Training(cells)),
        lambda cells, runs: epitool.evaluate(runs, cells=cells),
        lambda cells, runs: epitool.predict("run", cells=cells).to_arrow(),
        lambda cells, runs: epitool.export_pairs(cells=cells).to_arrow(),
        lambda cells, runs: epitool.export_scores("run", cells=cells).to_arrow(),
        lambda cells, runs: list(epitool.export_sequences("enhancer", cells=cells)),
        lambda cells, runs: epitool.import_scores("x.tsv", "enhancer_start", cells=cells),
    ],
)
def test_string_is_one_name(call):
    pairs = [
        [f"chr{n % 6 + 1}", 1000 * n, 1000 * n + 9, f"chr{n % 6 + 1}", 9**6, 9**6 + 9, n // 6 % 2]
        for n in range(2, 26)
    ]
    epitool.convert(write_pairs("x.tsv", pairs), cells=["K562"], null_genome=True)
    epitool.propensity(["distance"], epitool.Training(name="run"))
    assert call("K562", "run") == call(["K562"], ["run"])


def test_dir_lists_public_names_without_importing_them():
    script = "import sys, epitool; print(*dir(epitool)); print('numpy' in sys.modules)"
    names, has_numpy = subprocess.check_output(
        [sys.executable, "-c", script], text=True
    ).splitlines()
    assert {"link", "train", "Training", "UserError", "__version__"} <= set(names.split())
    assert has_numpy == "False"
