"""Importing other tools' link tables, in the layouts that their sources write."""

from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool.ingest.matching import RowMatches
from tests.benchmark_tables import simulate_benchmark, simulate_scores, write_columns
from tests.support import expect_error, parse_tsv, run_command, to_columns


@pytest.fixture
def links():
    """Store a benchmark, and return its pairs as scored links."""
    table = simulate_benchmark(chromosomes=3, loci=2)
    gene_index = np.unique(table["promoter_name"], return_inverse=True)[1]
    table["promoter_name"] = np.char.mod("GENE%d", gene_index)
    table["gene_id"] = np.char.mod("ENSG%011d", gene_index)
    epitool.convert(write_columns("K562.tsv", table))
    return {
        "chr": table["enhancer_chrom"],
        "start": table["enhancer_start"],
        "end": table["enhancer_end"],
        "gene": table["promoter_name"],
        "gene_id": table["gene_id"],
        "tss": table["promoter_start"],
        "tss_end": table["promoter_end"],
        "score": np.exp(simulate_scores(table, 1)).round(4),
    }


def write_links(links, header, *row_templates):
    """Write a row per link. Several templates alternate."""
    rows = [dict(zip(links, values)) for values in zip(*links.values())]
    lines = [row_templates[i % len(row_templates)].format(**row) for i, row in enumerate(rows)]
    Path("links.txt").write_text("\n".join([header, *lines, ""]).lstrip().replace(" ", "\t"))
    return "links.txt"


def select_columns(links, **columns):
    return {name: links[name] for name in ("chr", "start", "end", "gene", "score")} | columns


def import_score_array(path, **options):
    return to_columns(epitool.export_scores(epitool.import_scores(path, **options)))["score"]


ELEMENT = "{chr} {start} {end}"
SITE = "{chr} {tss} {tss_end}"
PROMOTER_PEAK = "{chr}_{tss}_{tss_end}"
LAYOUTS = {
    "abc_bedpe": ("", ELEMENT + " {chr} {tss} {tss} {gene}|{chr}:{start}-{end} {score} . ."),
    "old_abc_bedpe": (
        "",
        ELEMENT + " {chr} {tss} {tss} {gene}_intergenic|{chr}:{start}-{end} {score} . .",
    ),
    "bedpe_with_gene_last": ("", f"{ELEMENT} {SITE} peak|{{gene}} {{score}}"),
    "bedpe_with_site_first": ("", f"{SITE} {ELEMENT} {{gene}}|peak {{score}}"),
    "bedpe_in_either_order": ("", f"{SITE} {ELEMENT} . {{score}}", f"{ELEMENT} {SITE} . {{score}}"),
    "cell_ranger_arc": (
        "",
        f"{ELEMENT} {SITE} <OTHER_distal><{{gene}}> {{score}} . . 9.6 37809 peak-gene",
        f"{SITE} {ELEMENT} <{{gene}}><OTHER_distal> {{score}} . . 9.6 37809 gene-peak\n"
        f"{ELEMENT} {SITE} <OTHER_distal><{{gene}}_promoter> 99 . . 9.6 37809 peak-peak",
    ),
    "signac": (
        "seqnames,start,end,width,strand,score,gene,peak,zscore,pvalue",
        "{chr},{end},{tss},99,*,{score},{gene},{chr}-{start}-{end},3.9,0.02",
    ),
    "sce2g": (
        "chr start end name class TargetGene TargetGeneTSS TargetGeneEnsembl_ID CellType "
        "ABC.Score ARC.E2G.Score E2G.Score E2G.Score.qnorm E2G.Score.qnorm.ignoreTPM",
        ELEMENT + " genic|{chr}:{start}-{end} genic {gene} {tss} {gene_id} K562 1 2 3 {score} 4",
    ),
    "cicero": (
        '"","Peak1","Peak2","coaccess"',
        f'"1","{{chr}}_{{start}}_{{end}}","{PROMOTER_PEAK}",{{score}}',
        f'"2","{PROMOTER_PEAK}","{{chr}}_{{start}}_{{end}}",{{score}}',
    ),
    "archr_with_names": (
        "idxATAC idxRNA Correlation FDR VarQATAC VarQRNA geneName peakName",
        "7 9 {score} 1e-9 0.5 0.6 {gene} {chr}_{start}_{end}",
    ),
    "scenicplus_adjacencies": (
        "target region importance rho importance_x_rho importance_x_abs_rho Distance",
        "{gene} {chr}:{start}-{end} 0.1 0.2 {score} 0.3 [-116452]",
    ),
    "scenicplus_eregulons": (
        "Region Gene importance_R2G rho_R2G importance_x_rho TF",
        "{chr}:{start}-{end} {gene} 0.1 0.2 {score} GATA1\n"
        "{chr}:{start}-{end} {gene} 0.1 0.2 {score} TAL1",
    ),
    "ensembl_ids": ("chr start end gene score", ELEMENT + " {gene_id}.12 {score}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_scores_reads_layout(links, layout):
    score = import_score_array(write_links(links, *LAYOUTS[layout]))
    assert score == pytest.approx(links["score"])


def test_import_scores_rejects_archr_indices(links):
    path = write_links(links, "idxATAC idxRNA Correlation FDR", "7 9 {score} 1e-9")
    with expect_error("missing_column", "peakSet"):
        epitool.import_scores(path)


def test_import_scores_matches_symbols_in_any_case(links):
    columns = select_columns(links, gene=np.char.title(links["gene"]))
    assert import_score_array(write_columns("p.tsv", columns)) == pytest.approx(links["score"])


def test_import_scores_distinguishes_stored_symbols_by_case():
    table = simulate_benchmark(chromosomes=2, loci=1)
    table["promoter_name"] = np.resize(["dl", "Dl", "a", "b", "c"], len(table["label"]))
    epitool.convert(write_columns("fly.tsv", table))
    names = "enhancer_chrom", "enhancer_start", "enhancer_end", "promoter_name"
    columns = dict(zip(("chr", "start", "end", "gene"), map(table.get, names)))
    score = simulate_scores(table, 1)
    assert import_score_array(write_columns("p.tsv", columns, score=score)) == pytest.approx(score)


def test_import_scores_joins_by_overlap_if_few_elements_differ(links):
    end = links["end"] + 50 * (np.arange(len(links["end"])) < 5)
    path = write_columns("p.tsv", select_columns(links, end=end))
    assert import_score_array(path) == pytest.approx(links["score"])


def write_cell_types(links, column, names):
    columns = {name: np.tile(values, 3) for name, values in select_columns(links).items()}
    columns["score"] = np.concatenate([np.roll(links["score"], shift) for shift in (7, 0, 9)])
    return write_columns("p.tsv", columns | {column: np.repeat(names, len(links["score"]))})


@pytest.mark.parametrize("column", ["cell_line", "biosample", "tissue", "context"])
def test_import_scores_selects_cell_type_under_any_header(links, column):
    path = write_cell_types(links, column, ["GM12878", "k-562", "HepG2"])
    assert import_score_array(path) == pytest.approx(links["score"])


def test_import_scores_never_averages_unrecognized_cell_types(links):
    with expect_error("unknown_cell", "liver"):
        epitool.import_scores(write_cell_types(links, "tissue", ["liver", "lung", "skin"]))
    path = write_cell_types(links, "cluster", [1, 2, 3])
    with expect_error("conflicting_scores", "`aggregate`"):
        epitool.import_scores(path)
    assert (import_score_array(path, aggregate="max") >= links["score"]).all()


def test_import_scores_rejects_unrecognized_gene_names(links):
    is_renamed = np.arange(len(links["gene"])) % 5 > 0
    genes = np.where(is_renamed, np.char.add("LOC", links["gene"]), links["gene"])
    path = write_columns("p.tsv", select_columns(links, gene=genes))
    with expect_error("implausible_join", "LOCGENE", "`fill`"):
        epitool.import_scores(path)
    assert import_score_array(path, fill=0) == pytest.approx(links["score"] * ~is_renamed)


def test_evaluate_rejects_mostly_filled_join_when_quiet(links):
    path = write_columns("p.tsv", select_columns(links), np.argsort(links["score"])[:12])
    process = run_command("evaluate", "--scores", path, "-q", exit_code=1)
    assert "implausible_join" in process.stderr and not process.stdout


def test_evaluate_reads_cell_ranger_linkages(links):
    expected = epitool.import_scores(write_columns("p.tsv", select_columns(links)))
    path = write_links(links, *LAYOUTS["cell_ranger_arc"])
    [row] = parse_tsv(run_command("evaluate", "--scores", path).stdout)
    assert float(row["auprc"]) == pytest.approx(epitool.evaluate(expected)[0]["auprc"], abs=1e-5)


def test_import_scores_does_not_reuse_run_of_faulty_join(links, monkeypatch):
    path = write_columns("p.tsv", select_columns(links))
    with monkeypatch.context() as patch:
        patch.setattr(RowMatches, "aggregate", lambda *_: links["score"][::-1].copy())
        faulty_run = epitool.import_scores(path)
    assert import_score_array(path) == pytest.approx(links["score"])
    assert epitool.import_scores(path) == f"{faulty_run}-2"
