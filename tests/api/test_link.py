"""`link` on the simulation's peaks and genes, compared with brute-force row selections."""

import contextlib
import gzip
import itertools
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pytest
from msgspec import structs

import epitool
from epitool.formats.tables.writer import format_tables
from epitool.predictor.predictor import Predictor
from epitool.sample.candidates import Candidates
from tests import screens
from tests.support import (
    expect_error,
    get_log_codes,
    get_log_message,
    parse_tsv,
    read_directory,
    run_command,
    write_pairs,
)

COLUMNS = [
    "enhancer_chrom",
    "enhancer_start",
    "enhancer_end",
    "promoter_chrom",
    "promoter_start",
    "promoter_end",
    "enhancer_name",
    "gene",
    "gene_id",
    "distance",
    "score",
    "element_class",
    "expression_probability",
]
get_pair_key = itemgetter("enhancer_name", "gene")


@pytest.fixture(scope="module")
def files(simulation_directory):
    return simulation_directory / "a.ATAC.bed", simulation_directory / "a.genes.bed"


@pytest.fixture(scope="module")
def everything(files):
    return list_links(*files, everything=True)


def list_links(*files, **options):
    return pa.concat_tables(epitool.link(*files, **options)).to_pylist()


def select_top_scores(rows, key, count):
    ordered = sorted(rows, key=lambda row: (row[key], -row["score"]))
    groups = itertools.groupby(ordered, itemgetter(key))
    return [(name, row["score"]) for name, group in groups for row in list(group)[:count]]


def write_variants(rows):
    lines = [f"{chrom}\t{position + 1}\t{name}\n" for name, chrom, position in rows]
    Path("variants.txt").write_text("chr\tpos\trsid\n" + "".join(lines))
    return "variants.txt"


def test_link_command_prints_links_above_threshold(files, everything, tmp_path):
    process = run_command("link", "--peaks", files[0], "--genes", files[1])
    rows = parse_tsv(process.stdout)
    assert list(rows[0]) == COLUMNS
    min_score = min(float(row["score"]) for row in rows)
    assert list(map(get_pair_key, rows)) == [
        get_pair_key(row) for row in everything if row["score"] >= min_score
    ]
    assert len(rows) < len(everything) / 5
    assert "A score is the probability" in process.stderr and "validated on human" in process.stderr
    assert not any(tmp_path.iterdir())


def test_link_lists_each_pair_within_max_distance_once(everything):
    elements = {
        (row["enhancer_name"], row["enhancer_chrom"], row["enhancer_start"] + row["enhancer_end"])
        for row in everything
    }
    genes = {(row["gene"], row["promoter_chrom"], row["promoter_start"]) for row in everything}
    expected = [
        (element, gene, abs(doubled_midpoint // 2 - site))
        for (element, chrom, doubled_midpoint), (gene, gene_chrom, site) in itertools.product(
            elements, genes
        )
        if chrom == gene_chrom and abs(doubled_midpoint // 2 - site) <= 1_000_000
    ]
    assert sorted((*get_pair_key(row), row["distance"]) for row in everything) == sorted(expected)


def test_link_threshold_filters_rows(files, everything):
    threshold = sorted(row["score"] for row in everything)[-200]
    assert list_links(*files, threshold=threshold) == [
        r for r in everything if r["score"] >= threshold
    ]


def test_link_gene_filters_rows(files, everything):
    assert list_links(*files, everything=True, gene=["gene7", "GENE30"]) == [
        row for row in everything if row["gene"] in ("GENE7", "GENE30")
    ]


def test_link_top_selects_genes_per_element(files, everything, monkeypatch):
    monkeypatch.setattr("epitool.sample.candidates._BLOCK", 3000)
    rows = list_links(*files, everything=True, top=2)
    assert select_top_scores(rows, "enhancer_name", 99) == select_top_scores(
        everything, "enhancer_name", 2
    )


def test_link_top_selects_elements_per_gene(files, everything):
    gene_rows = [row for row in everything if row["gene"] == "GENE7"]
    scores = [row["score"] for row in list_links(*files, everything=True, top=3, gene="GENE7")]
    assert scores == sorted((row["score"] for row in gene_rows), reverse=True)[:3]


def test_link_is_independent_of_block_concurrency(files, everything, monkeypatch):
    monkeypatch.setattr("epitool.sample.candidates._BLOCK", 3000)
    monkeypatch.setattr("epitool.runtime.parallel.get_thread_count", lambda: 3)
    assert list_links(*files, everything=True) == everything


def test_link_without_rows_returns_columns(files):
    [table] = epitool.link(*files, threshold=2)
    assert table.column_names == COLUMNS and not len(table)


def test_link_ranks_genes_of_variants(files, everything, caplog):
    elements = {row["enhancer_name"]: row for row in everything[::97]}
    overlapping = [
        (name, row["enhancer_chrom"], row["enhancer_start"]) for name, row in elements.items()
    ]
    variants = write_variants([*overlapping, ("nowhere", "chr1", 1), ("elsewhere", "chr99", 5000)])
    ranked = list_links(*files, variants=variants, everything=True)
    for name, _, position in overlapping:
        rows = [row for row in ranked if row["variant"] == name]
        expected = [row["score"] for row in everything if row["enhancer_name"] == name]
        assert [row["score"] for row in rows] == sorted(expected, reverse=True)
        assert [row["rank"] for row in rows] == list(range(1, len(rows) + 1))
        nearest = min(rows, key=lambda row: abs(row["promoter_start"] - position))
        assert [row for row in rows if row["nearest"]] == [nearest]
    message = get_log_message(caplog, "omitted_variants")
    assert "1 in no peak (nowhere); 1 on a chromosome without peaks (elsewhere)" in message

    top_or_nearest = [row for row in ranked if row["rank"] == 1 or row["nearest"]]
    assert list_links(*files, variants=variants, top=1) == top_or_nearest
    assert list_links(*files, variants=variants, threshold=2) == [r for r in ranked if r["nearest"]]


def test_link_lists_nearest_gene_beyond_max_distance(files, everything):
    promoter_row = next(row for row in everything if row["distance"] < 300)
    variants = write_variants(
        [("rs1", promoter_row["enhancer_chrom"], promoter_row["promoter_start"])]
    )
    Path("far.bed").write_text(f"{promoter_row['enhancer_chrom']}\t9000000\t9001000\tFAR\t0\t+\n")
    [row] = list_links(files[0], "far.bed", variants=variants)
    assert (row["gene"], row["score"] != row["score"], row["rank"]) == ("FAR", True, None)


def test_link_requires_chain_for_variants_of_other_assembly(files, everything):
    row = everything[0]
    Path("v.hg19.bed").write_text(
        f"chr1\t{row['enhancer_start'] - 700}\t{row['enhancer_start'] - 699}\trs1\n"
    )
    with expect_error("assembly_mismatch", "`chain=", "hg19ToHg38"):
        list_links(*files, variants="v.hg19.bed", assembly="hg38")
    Path("shift.chain").write_text(
        "chain 1 chr1 249250621 + 0 900000 chr1 248956422 + 700 900700 1\n900000\n\n"
    )
    lifted = list_links(*files, variants="v.hg19.bed", chain="shift.chain", assembly="hg38")
    assert {lifted_row["enhancer_name"] for lifted_row in lifted} == {row["enhancer_name"]}


def test_link_plot_overwrites_only_with_replace(files, simulation_directory):
    options = {
        "gene": "GENE7",
        "tracks": simulation_directory / "a.tracks.csv",
        "plot": "locus.svg",
    }
    Path("locus.svg").write_text("mine")
    with expect_error("output_exists", "`replace=True`"):
        epitool.link(*files, **options)
    epitool.link(*files, **options, replace=True)
    figure = Path("locus.svg").read_text()
    assert all(f">{text}<" in figure for text in ("GENE7", "H3K27ac", "chr1 (kb)", "threshold"))


def test_link_warns_of_chromosome_without_ctcf_sites(files, simulation_directory, caplog):
    sites = (simulation_directory / "ctcf_sites.bed").read_text().splitlines(True)
    Path("partial.bed").write_text("".join(line for line in sites if not line.startswith("chr2\t")))
    list_links(
        *files, model="contact", gene="GENE7", ctcf_sites=simulation_directory / "ctcf_sites.bed"
    )
    assert "unmeasured_chromosomes" not in get_log_codes(caplog)
    list_links(*files, model="contact", gene="GENE7", ctcf_sites="partial.bed")
    list(epitool.predict("contact", simulation_directory / "a.tsv", ctcf_sites="partial.bed"))
    assert get_log_message(caplog, "unmeasured_chromosomes").count("chr2") == 2


def test_link_warns_if_contact_model_lacks_ctcf_sites(files, simulation_directory, caplog):
    options = {"model": "contact", "gene": "GENE7", "everything": True}
    oriented = list_links(*files, ctcf_sites=simulation_directory / "ctcf_sites.bed", **options)
    assert "missing_ctcf_sites" not in get_log_codes(caplog)
    unoriented = list_links(*files, **options)
    assert "missing_ctcf_sites" in get_log_codes(caplog)
    assert (
        list(map(get_pair_key, unoriented)) == list(map(get_pair_key, oriented))
        and unoriented != oriented
    )


def test_link_warns_of_unvalidated_species(files, caplog):
    list_links(*files, assembly="mm10", gene="GENE7")
    assert "unvalidated_species" in get_log_codes(caplog)


def test_link_prefers_run_over_shipped_model(files, simulation_directory, caplog):
    epitool.convert(simulation_directory / "a.tsv")
    epitool.propensity(["distance"], epitool.Training(name="regulation"))
    rows = list_links(*files, everything=True, gene="GENE7")
    assert "shipped_model_shadowed" in get_log_codes(caplog)
    assert "loop" in get_log_message(caplog, "score_description")
    assert min(row["distance"] for row in rows) >= 10_000


@pytest.mark.parametrize("style", ["e2g", "igvf"])
def test_link_output_is_read_by_import_scores(files, everything, style):
    sampled_rows = everything[::50]
    min_positive_score = sorted(row["score"] for row in sampled_rows)[-40]
    screen = [
        [*(row[name] for name in COLUMNS[:6]), row["gene"], int(row["score"] >= min_positive_score)]
        for row in sampled_rows
    ]
    epitool.convert(write_pairs("a.tsv", screen, ("gene", "label")))
    tables = epitool.link(*files, everything=True, style=style, cell="a")
    Path("links.txt").write_bytes(b"".join(format_tables(tables)))
    [result] = epitool.evaluate([epitool.import_scores("links.txt")])
    assert (result["pairs"], result["auprc"]) == (len(sampled_rows), 1)


def test_link_count_is_robust_to_lenient_peaks(data):
    peaks = data / "abc/K562.chr22.GRCh38.atac.narrowPeak.gz"
    genes = data / "genes/CollapsedGeneBounds.hg38.bed.gz"
    lines = gzip.decompress(peaks.read_bytes()).decode().splitlines(keepends=True)
    lines.sort(key=lambda line: -float(line.split()[6]))
    Path("strict.narrowPeak").write_text("".join(lines[: len(lines) // 3]))
    lenient = list_links(peaks, genes)
    strict = list_links("strict.narrowPeak", genes)
    genes_on_chr22 = gzip.decompress(genes.read_bytes()).count(b"\nchr22\t")
    assert genes_on_chr22 < len(lenient) <= 10 * genes_on_chr22
    assert len(lenient) <= 1.5 * len(strict)


@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        ({"threshold": 0.5, "everything": True}, "conflicting_options", "`threshold`"),
        ({"top": 0}, "out_of_range", "`top`"),
        ({"gene": "GEN7"}, "unknown_gene", "GENE7"),
        ({"plot": "locus.png"}, "ambiguous_gene", "`gene`"),
        ({"plot": "locus.jpg", "gene": "GENE7"}, "invalid_extension", "locus.jpg"),
        ({"model": "regulatoin"}, "model_not_found", "regulation"),
    ],
)
def test_link_rejects_invalid_options(files, options, code, value):
    with expect_error(code, value):
        list_links(*files, **options)


def test_link_rejects_model_of_width_dependent_features(files, simulation_directory):
    epitool.convert(simulation_directory / "a.tsv")
    epitool.compute_features("ep", tracks=simulation_directory / "a.tracks.csv")
    [row] = epitool.train("targetfinder", epitool.Training(fold=0), trees=epitool.TreeSettings(2))
    with expect_error("unsupported_model", "`predict()`"):
        epitool.link(*files, model=row["run"], tracks=simulation_directory / "a.tracks.csv")


def test_link_builds_candidates_once(files, monkeypatch):
    samples = []
    from_sample = Candidates.from_sample

    def record_call(sample):
        samples.append(sample)
        return from_sample(sample)

    monkeypatch.setattr(Candidates, "from_sample", record_call)
    for model in ("regulation", "abc"):
        list_links(*files, model=model, gene="GENE7")
    assert len(samples) == 2


@pytest.mark.parametrize("is_named", [False, True])
def test_link_caches_only_in_named_store(files, simulation_directory, is_named):
    epitool.convert(simulation_directory / "a.tsv")
    contents = read_directory("epitool.zarr")
    store = "epitool.zarr" if is_named else None
    genome = simulation_directory / "genome.fa"
    assert list_links(*files, model="contact", genome=genome, everything=True, top=1, store=store)
    assert (read_directory("epitool.zarr") != contents) == is_named


def test_link_ignores_corrupt_default_store(files, simulation_directory, monkeypatch):
    expected = list_links(*files)
    epitool.convert(simulation_directory / "a.tsv")
    Path("epitool.zarr/zarr.json").write_text("{")
    assert list_links(*files) == expected
    with expect_error("model_not_found", "regulatoin"):
        list_links(*files, model="regulatoin")
    monkeypatch.setenv("EPITOOL_STORE", "epitool.zarr")
    with pytest.raises(epitool.UserError, match=r"epitool\.zarr"):
        list_links(*files)


@pytest.fixture(scope="module")
def screen_directory(tmp_path_factory):
    """A sample, and m.epitool: a regulation model trained on its pairs 20 to 200 kb apart."""
    directory = tmp_path_factory.mktemp("screen")
    sample = screens.simulate_sample()
    screens.write_sample(sample.select_tracks(["DNase"]), directory)
    pairs = screens.simulate_screen(sample)
    with contextlib.chdir(directory):
        epitool.convert(
            screens.write_screen(pairs[pairs.compute_distances() >= 20_000], Path("s.tsv"))
        )
        epitool.compute_features("regulation", tracks="tracks.csv", genes="genes.bed")
        [row] = epitool.train("regulation", epitool.Training(fold=0), trees=epitool.TreeSettings(5))
        epitool.export_model(row["run"], "m.epitool")
    return directory


def list_distances(directory, model):
    rows = list_links(
        directory / "DNase.bed", directory / "genes.bed", model=model, everything=True
    )
    return sorted(row["distance"] for row in rows)


def save_with_distances(directory, training_distances):
    predictor = Predictor.open(directory / "m.epitool")
    predictor.card = structs.replace(predictor.card, training_distances=training_distances)
    predictor.save(Path("edited.epitool"))
    return "edited.epitool"


def test_link_stays_within_training_distances(screen_directory):
    model = screen_directory / "m.epitool"
    min_trained, max_trained = Predictor.open(model).card.training_distances
    assert 20_000 <= min_trained < 21_000 and 199_000 < max_trained <= 200_000
    distances = list_distances(screen_directory, model)
    all_distances = list_distances(screen_directory, "regulation")
    assert [d for d in distances if d > 1000] == [
        d for d in all_distances if min_trained <= d <= max_trained
    ]
    # A gene's own promoter is scored by a rule, so it stays.
    assert distances.count(0) == all_distances.count(0) > 0


def test_link_uses_default_distances_for_card_without_them(screen_directory):
    distances = list_distances(screen_directory, save_with_distances(screen_directory, None))
    assert distances == list_distances(screen_directory, "regulation")


def test_link_rejects_model_trained_beyond_max_distance(screen_directory):
    model = save_with_distances(screen_directory, (2_000_000, 3_000_000))
    with expect_error("unsupported_model", "2,000,000"):
        list_distances(screen_directory, model)
