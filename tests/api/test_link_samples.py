"""`link` on many samples: the three kinds of input, and agreement with single samples."""

from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import epitool
from epitool.formats.tables.writer import format_tables
from epitool.linking import sample_scores
from tests.sample.synthetic import write_rows
from tests.support import expect_error, get_log_message, parse_tsv, run_command

NAMES = ("a", "b", "c")
PEAK_COUNT = 400
CHROM = np.repeat(["chr1", "chr2"], PEAK_COUNT // 2)
START = 50_000 + 12_000 * (np.arange(PEAK_COUNT) % (PEAK_COUNT // 2))
PEAK_IDS = np.array([f"id{index}" for index in range(PEAK_COUNT)])
IS_PROMOTER = np.arange(PEAK_COUNT) % 8 == 0
SYMBOLS = [f"G{index}" for index in range(IS_PROMOTER.sum())]
get_pair_key = itemgetter("enhancer_name", "gene")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three samples as counts, as fragments and as peak calls, each lacking some distal peaks."""
    directory = tmp_path_factory.mktemp("samples")
    rng = np.random.default_rng(0)
    sites = START[IS_PROMOTER] + 250
    strands = ["+"] * len(sites)
    write_rows(
        directory / "genes.bed",
        CHROM[IS_PROMOTER],
        sites,
        sites + 9000,
        SYMBOLS,
        sites * 0,
        strands,
    )
    write_rows(directory / "peaks.bed", CHROM, START, START + 500, PEAK_IDS)
    counts = {}
    fragments = []
    for name in NAMES:
        is_open = IS_PROMOTER | (rng.random(PEAK_COUNT) < 0.7)
        signal = (rng.lognormal(2.5, 0.8, PEAK_COUNT) + 60 * IS_PROMOTER) * is_open
        counts[name] = rng.poisson(signal)
        rows = np.repeat(np.arange(PEAK_COUNT), counts[name])
        start = START[rows] + rng.integers(-90, 500, len(rows))
        barcodes = [f"{name}{cell}" for cell in rng.integers(0, 5, len(rows))]
        path = directory / f"{name}.fragments.tsv"
        write_rows(path, CHROM[rows], start, start + 100, barcodes, rows * 0 + 1)
        fragments.append(path.read_text())
        write_rows(
            directory / f"{name}.counts.bed", CHROM, START, START + 500, PEAK_IDS, counts[name]
        )
        start = START + rng.integers(-100, 100, PEAK_COUNT)
        columns = (CHROM, start, start + 500, name + PEAK_IDS, signal.round(3))
        write_rows(directory / f"{name}.bed", *(column[is_open] for column in columns))
        rows = is_open & (signal > 15)
        write_rows(directory / f"{name}.H3K27ac.bed", *(column[rows] for column in columns))
    (directory / "fragments.tsv").write_text("".join(fragments))
    barcodes = [f"{name}{cell}" for name in NAMES for cell in range(5)]
    write_rows(directory / "clusters.tsv", barcodes, [barcode[0] for barcode in barcodes])
    saf = {"Geneid": PEAK_IDS, "Chr": CHROM, "Start": START + 1, "End": START + 500}
    pd.DataFrame(saf | counts).to_csv(directory / "counts.tsv", sep="\t", index=False)
    rows = "".join(f"{name},ATAC,{name}.bed\n" for name in NAMES)
    (directory / "samples.csv").write_text("sample,name,filename\n" + rows)
    return directory


@pytest.fixture(scope="module")
def list_links(directory):
    def list_links(peaks=None, **options):
        return epitool.link(peaks, directory / "genes.bed", **options).to_arrow().to_pylist()

    return list_links


@pytest.fixture(scope="module")
def everything(directory, list_links):
    return list_links(samples=directory / "samples.csv", everything=True)


def build_sheet(directory, *rows):
    rows = [(sample, name, str(directory / filename)) for sample, name, filename in rows]
    return pd.DataFrame(rows, columns=["sample", "name", "filename"])


def select_sample(rows, name):
    return [row for row in rows if row["sample"] == name]


def index_scores(rows):
    """Key scores by the gene and the peak's id, without the prefix of the sample that named it."""
    return {(row["enhancer_name"].lstrip("abc"), row["gene"]): row["score"] for row in rows}


def test_link_gives_same_links_from_sheet_fragments_and_counts(directory, list_links):
    peaks = directory / "peaks.bed"
    expected = list_links(counts=directory / "counts.tsv")
    reads = [(name, "ATAC", f"{name}.fragments.tsv") for name in NAMES]
    consensus = [(name, "ATAC", "peaks.bed") for name in NAMES]
    columns = [(name, "ATAC", f"{name}.counts.bed") for name in NAMES]
    cells = {"fragments": directory / "fragments.tsv", "clusters": directory / "clusters.tsv"}
    assert {row["sample"] for row in expected} == set(NAMES)
    assert {row["enhancer_name"] for row in expected} <= set(PEAK_IDS)
    assert list_links(peaks, **cells) == expected
    assert list_links(peaks, samples=build_sheet(directory, *reads)) == expected
    assert list_links(samples=build_sheet(directory, *consensus, *reads)) == expected
    assert list_links(samples=build_sheet(directory, *columns)) == expected


def test_link_accepts_data_frames(directory, list_links):
    expected = list_links(counts=directory / "counts.tsv")
    assert list_links(counts=pd.read_table(directory / "counts.tsv")) == expected
    tables = {
        name: pd.read_table(directory / f"{name}.tsv", header=None)
        for name in ("fragments", "clusters")
    }
    assert list_links(directory / "peaks.bed", **tables) == expected


@pytest.mark.parametrize("model", ["regulation", "abc"])
def test_link_scores_each_sample_as_alone(directory, list_links, model):
    rows = list_links(samples=directory / "samples.csv", model=model)
    assert list(rows[0])[-1] == "sample"
    for name in NAMES:
        alone = list_links(directory / f"{name}.bed", model=model)
        assert index_scores(select_sample(rows, name)) == index_scores(alone)


def test_link_everything_has_same_rows_for_each_sample(everything):
    first, *others = (list(map(get_pair_key, select_sample(everything, name))) for name in NAMES)
    assert len(set(first)) == len(first)
    assert others == [first, first]


def test_link_scores_uncalled_peaks_as_weak(directory, list_links, everything):
    alone = index_scores(list_links(directory / "a.bed", everything=True))
    threshold = min(row["score"] for row in list_links(directory / "a.bed"))
    scores = index_scores(select_sample(everything, "a"))
    uncalled_ids = {peak_id for peak_id, _ in scores} - {peak_id for peak_id, _ in alone}
    uncalled = [score for key, score in scores.items() if key[0] in uncalled_ids]
    assert 0 < min(uncalled) <= max(uncalled) < threshold


def test_link_threshold_filters_everything(directory, list_links, everything):
    rows = list_links(samples=directory / "samples.csv", threshold=0.1)
    assert rows == [row for row in everything if row["score"] >= 0.1]


@pytest.mark.parametrize("options", [{}, {"everything": True}, {"top": 1}, {"promoters": False}])
def test_link_matrix_has_every_score_of_selected_pairs(
    directory, list_links, everything, monkeypatch, options
):
    monkeypatch.setattr(sample_scores, "_BLOCK_SCORES", 900)
    monkeypatch.setattr(sample_scores, "_MAX_CACHED_LINKERS", 2)
    samples = directory / "samples.csv"
    matrix = list_links(samples=samples, style="matrix", **options)
    selected = set(map(get_pair_key, list_links(samples=samples, **options)))
    assert sorted(map(get_pair_key, matrix)) == sorted(selected)
    assert tuple(matrix[0])[-3:] == NAMES
    scores = {(*get_pair_key(row), row["sample"]): row["score"] for row in everything}
    assert all(row[name] == scores[*get_pair_key(row), name] for row in matrix for name in NAMES)


def test_link_matrix_keeps_distance_range_of_contact_model(directory, list_links):
    options = {"samples": directory / "samples.csv", "model": "contact", "everything": True}
    rows = select_sample(list_links(**options, gene="G3"), "b")
    matrix = list_links(**options, gene="G3", style="matrix")
    assert [row["b"] for row in matrix] == [row["score"] for row in rows]


def test_link_filters_many_samples(directory, list_links, everything):
    regions = pd.DataFrame({"chrom": ["chr1"], "start": [0], "end": [400_000], "name": ["r"]})
    rows = list_links(
        samples=directory / "samples.csv",
        everything=True,
        gene="G2",
        regions=regions,
        max_distance=100_000,
    )
    assert {row.pop("region") for row in rows} == {"r"}
    assert rows == [
        row
        for row in everything
        if row["gene"] == "G2" and row["distance"] <= 100_000 and row["enhancer_start"] < 400_000
    ]


def test_link_ranks_variant_genes_per_sample(directory, list_links):
    variants = pd.DataFrame({"chr": ["chr1"], "pos": [START[8] + 250], "rsid": ["rs1"]})
    rows = list_links(samples=directory / "samples.csv", variants=variants, top=1)
    assert [(row["variant"], row["gene"], row["sample"]) for row in rows] == [
        ("rs1", "G1", name) for name in NAMES
    ]


def test_link_uses_marks_of_each_sample(directory, list_links):
    marks = build_sheet(directory, ("b", "H3K27ac", "b.H3K27ac.bed"))
    sheet = pd.concat(
        [build_sheet(directory, *((name, "ATAC", f"{name}.bed") for name in "ab")), marks]
    )
    rows = list_links(samples=sheet)
    alone = list_links(directory / "b.bed", tracks={"H3K27ac": directory / "b.H3K27ac.bed"})
    assert index_scores(select_sample(rows, "b")) == index_scores(alone)
    assert index_scores(select_sample(rows, "a")) == index_scores(list_links(directory / "a.bed"))

    unmarked = list_links(counts=directory / "counts.tsv")
    marked = list_links(counts=directory / "counts.tsv", samples=marks)
    common = list_links(counts=directory / "counts.tsv", tracks=marks[["name", "filename"]])
    assert select_sample(marked, "a") == select_sample(unmarked, "a") != select_sample(common, "a")
    assert select_sample(marked, "b") == select_sample(common, "b") != select_sample(unmarked, "b")


def test_link_uses_expression_column_of_each_sample(directory, list_links, caplog):
    expression = pd.DataFrame({"gene": SYMBOLS, "other": 50.0, "b": 50.0, "a": 50.0})
    expression.loc[3, "a"] = expression.loc[4, "b"] = 0
    rows = list_links(samples=directory / "samples.csv", expression=expression)
    assert "c" in get_log_message(caplog, "missing_expression_column")
    for name, options in [
        ("a", {"expression": expression}),
        ("b", {"expression": expression}),
        ("c", {}),
    ]:
        alone = list_links(directory / f"{name}.bed", cell=name, **options)
        assert index_scores(select_sample(rows, name)) == index_scores(alone)
    assert "G3" not in {row["gene"] for row in select_sample(rows, "a")}
    assert "G3" in {row["gene"] for row in select_sample(rows, "b")}


def test_link_skips_shallow_clusters(directory, list_links, caplog):
    counts = pd.read_table(directory / "counts.tsv")
    expected = list_links(counts=counts)
    counts = counts.assign(empty=0, rare=counts["a"] // 70)
    assert list_links(counts=counts) == expected
    message = get_log_message(caplog, "samples_skipped")
    assert all(text in message for text in ("2 of 5", "empty", "rare"))
    with expect_error("shallow_sample", "rare"):
        list_links(counts=counts.drop(columns=list(NAMES)))
    unvalidated = list_links(counts=counts, validate=False, everything=True, gene="G1")
    assert {row["sample"] for row in unvalidated} == {*NAMES, "rare"}


def test_link_names_sample_that_fails_check(directory, list_links):
    peaks = pd.read_table(directory / "b.bed", header=None)
    path = write_rows(Path("p_values.bed").absolute(), *peaks.T.values[:4], 1 / peaks[4])
    with expect_error("reversed_signal", "'b'"):
        list_links(samples=build_sheet(directory, ("a", "ATAC", "a.bed"), ("b", "ATAC", path)))


@pytest.mark.parametrize("style", ["igvf", "interact", "e2g", "bedpe"])
def test_link_styles_name_every_sample(directory, style):
    tables = list(
        epitool.link(genes=directory / "genes.bed", samples=directory / "samples.csv", style=style)
    )
    column = {"interact": "exp", "e2g": "CellType"}.get(style, "sample")
    table = pa.concat_tables(tables)
    assert set(table[column].to_pylist()) == set(NAMES)
    lines = b"".join(format_tables(tables)).decode().splitlines()
    assert {line.count("\t") for line in lines if "\t" in line} == {table.num_columns - 1}
    assert ("# SampleTermName: a, b, c" in lines) == (style == "igvf")


@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        ({"fragments": "fragments.tsv", "peaks": "peaks.bed"}, "missing_input", "clusters"),
        ({"samples": "samples.csv", "clusters": "clusters.tsv"}, "unused_option", "clusters"),
        ({"counts": "counts.tsv", "fragments": "fragments.tsv"}, "conflicting_options", "counts"),
        ({"counts": "counts.tsv", "samples": "samples.csv"}, "conflicting_options", "ATAC"),
    ],
)
def test_link_rejects_inconsistent_inputs(directory, list_links, options, code, value):
    with expect_error(code, value):
        list_links(**{name: directory / filename for name, filename in options.items()})


@pytest.mark.parametrize(
    ("text", "code", "value"),
    [
        ("sample,name,filename\nx,H3K27ac,{0}/a.bed\n", "missing_peaks", "for x"),
        ("sample,name,filename\nx,ATAC,{0}/a.fragments.tsv\n", "missing_peaks", "`peaks`"),
        ("sample,name,filename\nx,ATAC,absent.bed\n", "file_not_found", "line 2"),
        ("sample,name,filename\n,ATAC,{0}/a.bed\n", "invalid_cell", "line 2"),
        ("sample,filename\nx,{0}/a.bed\n", "missing_column", "name"),
        ("sample,name,filename,grp\nx,ATAC,{0}/a.bed,1\n", "unknown_column", "grp"),
        (
            "sample,name,filename,group\nx,ATAC,{0}/a.bed,1\nx,CTCF,{0}/b.bed,2\n",
            "conflicting_groups",
            "line 3",
        ),
    ],
)
def test_link_rejects_invalid_sheet(directory, list_links, text, code, value):
    Path("sheet.csv").write_text(text.format(directory))
    with expect_error(code, value):
        list_links(samples="sheet.csv")


def test_link_rejects_matrix_of_one_peak_file(directory, list_links):
    with expect_error("conflicting_options", "matrix"):
        list_links(directory / "a.bed", style="matrix")


def test_link_rejects_sample_named_as_column(directory, list_links):
    counts = pd.read_table(directory / "counts.tsv").rename(columns={"a": "distance"})
    with expect_error("duplicate_column", "distance"):
        list_links(counts=counts, style="matrix")


def test_link_command_reads_fragments_from_pipe(directory, list_links):
    process = run_command(
        *("link", "--peaks", "peaks.bed", "--genes", "genes.bed", "--format", "matrix"),
        *("--fragments", "-", "--clusters", "clusters.tsv"),
        input=(directory / "fragments.tsv").read_text(),
        cwd=directory,
    )
    expected = list_links(counts=directory / "counts.tsv", style="matrix")
    assert [float(row["b"]) for row in parse_tsv(process.stdout)] == [row["b"] for row in expected]


def test_link_rejects_sample_of_other_assembly(data):
    rows = [
        ("K562", "ATAC", "abc/K562.chr22.GRCh38.atac.narrowPeak.gz"),
        ("Ery", "ATAC", "blood/Ery.narrowPeak.gz"),
    ]
    with expect_error("assembly_mismatch", "'Ery'"):
        epitool.link(samples=build_sheet(data, *rows))
