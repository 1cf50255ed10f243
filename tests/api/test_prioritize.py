"""`prioritize` on small tables of genes and variants, and on real data."""

from collections import defaultdict
from pathlib import Path

import pandas as pd
import pytest

import epitool
from epitool.linking import prioritization
from tests.support import expect_error, get_log_codes, get_log_message, parse_tsv, run_command

COLUMNS = [
    "trait",
    "credible_set",
    "gene",
    "gene_id",
    "rank",
    "probability",
    "nearest",
    "distance",
    "lead_variant",
    "sample",
    "link_score",
    "evidence",
]
GENES = [
    ("1", 100_000, 120_000, "Left", "+"),
    ("1", 200_000, 230_000, "Middle", "-"),
    ("1", 400_000, 410_000, "Right", "+"),
    ("2", 100_000, 120_000, "Other", "+"),
]


def write_genes():
    lines = (
        f"{chrom}\t{start}\t{end}\t{name}\t0\t{sign}\n" for chrom, start, end, name, sign in GENES
    )
    Path("genes.bed").write_text("".join(lines))
    return "genes.bed"


def prioritize(*lines, **options):
    Path("variants.tsv").write_text("".join(line.replace(" ", "\t") + "\n" for line in lines))
    options.setdefault("genes", write_genes())
    return epitool.prioritize_genes("variants.tsv", **options).to_arrow().to_pylist()


def get_probabilities(rows):
    probabilities = defaultdict(dict)
    for row in rows:
        probabilities[row["credible_set"]][row["gene"]] = row["probability"]
    return probabilities


def get_top_genes(rows):
    return {row["credible_set"]: row["gene"] for row in rows if row["rank"] == 1}


def test_prioritize_command_ranks_builtin_genes():
    Path("susie.GRCh38.csv").write_text("rsid,chr,pos,pip,cs\nrs1175550,1,3774964,0.99,L1\n")
    rows = parse_tsv(run_command("prioritize", "susie.GRCh38.csv", "--top", 2).stdout)
    assert list(rows[0]) == COLUMNS
    assert [row["rank"] for row in rows] == ["1", "2"]
    top_row = [
        rows[0][name] for name in ("credible_set", "gene", "nearest", "lead_variant", "sample")
    ]
    assert top_row == ["L1", "SMIM1", "1", "rs1175550", "NA"]


def test_prioritize_weights_variants_by_posterior():
    alone = get_probabilities(prioritize("rsid chr pos", "a 1 110001", "b 1 399001"))
    rows = prioritize("rsid chr pos pip cs", "a 1 110001 0.2 x", "b 1 399001 0.6 x")
    expected = {gene: 0.25 * alone["a"][gene] + 0.75 * alone["b"][gene] for gene in alone["a"]}
    assert get_probabilities(rows)["x"] == pytest.approx(expected, abs=2e-5)
    assert sum(expected.values()) == pytest.approx(1, abs=1e-4)
    assert [(row["gene"], row["nearest"], row["lead_variant"]) for row in rows[:2]] == [
        ("Right", 1, "b"),
        ("Left", 0, "a"),
    ]
    assert [(row["distance"], row["evidence"]) for row in rows[:2]] == [
        (1000, "in the promoter"),
        (10_000, "inside the gene"),
    ]


def test_prioritize_separates_sets_by_trait_and_region():
    rows = prioritize(
        "chr pos trait region cs_id", "1 110001 x r1 1", "1 399001 x r2 1", "1 210001 y r1 1", top=1
    )
    assert [(row["trait"], row["credible_set"], row["gene"]) for row in rows] == [
        ("x", "r1:1", "Left"),
        ("x", "r2:1", "Right"),
        ("y", "r1:1", "Middle"),
    ]


def test_prioritize_splits_label_on_two_chromosomes(caplog):
    rows = prioritize("chr pos cs", "1 110001 1", "2 110001 1", "1 399001 2")
    assert get_top_genes(rows) == {
        "1:110001-110001:1": "Left",
        "2:110001-110001:1": "Other",
        "2": "Right",
    }
    assert "repeated_set_label" in get_log_codes(caplog)


@pytest.mark.parametrize("label", ["-1", "NA", "0"])
def test_prioritize_omits_variants_outside_sets(label):
    rows = prioritize("chr pos pip cs", "1 110001 0.97 1", f"1 399001 0.1 {label}")
    assert get_top_genes(rows) == {"1": "Left"}


def test_prioritize_keeps_set_zero_with_full_posterior():
    rows = prioritize("chr pos pip cs", "1 110001 0.97 1", "1 399001 0.96 0")
    assert get_top_genes(rows) == {"1": "Left", "0": "Right"}


def test_prioritize_counts_repeated_variant_once():
    lines = ("chr pos pip cs", "1 110001 0.5 1", "1 399001 0.4 1")
    assert prioritize(*lines, lines[2]) == prioritize(*lines)


def test_prioritize_is_independent_of_batch_size(monkeypatch):
    lines = ["chr pos cs", *(f"1 {90_001 + 9_000 * index} s{index % 7}" for index in range(40))]
    expected = prioritize(*lines)
    monkeypatch.setattr(prioritization, "_BATCH_SIZE", 4)
    assert prioritize(*lines) == expected


@pytest.mark.parametrize(
    ("header", "cells", "evidence"),
    [
        ("Consequence SYMBOL", "missense_variant Middle", "coding variant"),
        ("most_severe gene_most_severe", "splice_donor_variant Middle", "splice variant"),
        ("Coding CodingVariantGene", "True Middle", "coding variant"),
    ],
)
def test_prioritize_assigns_annotated_variant_to_its_gene(header, cells, evidence):
    top_row = prioritize(f"chr pos {header}", f"1 110001 {cells}")[0]
    assert (top_row["gene"], top_row["evidence"]) == ("Middle", evidence)
    assert top_row["probability"] >= 0.9


@pytest.mark.parametrize(
    "term", ["synonymous_variant", "splice_donor_region_variant", "intron_variant"]
)
def test_prioritize_ignores_terms_that_change_no_protein(term):
    rows = prioritize("chr pos Consequence SYMBOL", f"1 110001 {term} Middle")
    assert rows == prioritize("chr pos", "1 110001")


def test_prioritize_reads_vcf_annotation():
    info = "AC=1;CSQ=G|intron_variant|MODIFIER|Left|,G|stop_gained|HIGH|Middle|"
    rows = prioritize("#CHROM POS ID REF ALT QUAL FILTER INFO", f"1 110001 a A G . . {info}")
    assert (rows[0]["gene"], rows[0]["evidence"]) == ("Middle", "coding variant")


def test_prioritize_reads_cds_and_splice_sites_from_gtf():
    features = [("gene", 100_001, 120_000), ("exon", 104_001, 105_000), ("CDS", 104_501, 105_000)]
    lines = (
        f'1\t.\t{kind}\t{start}\t{end}\t.\t+\t.\tgene_id "g"; gene_name "G";\n'
        for kind, start, end in features
    )
    Path("genes.gtf").write_text("".join(lines))
    positions = (104_500, 104_501, 105_000, 105_002, 105_003)
    rows = prioritize("chr pos", *(f"1 {position}" for position in positions), genes="genes.gtf")
    assert [row["evidence"].split()[0] for row in rows] == [
        "inside",
        "coding",
        "coding",
        "splice",
        "inside",
    ]


def test_prioritize_ranks_distant_gene_and_counts_unknown_contig(caplog):
    rows = prioritize("rsid chr pos", "a 2 9000001", "b 3 100")
    assert [(row["gene"], row["probability"]) for row in rows] == [("Other", 1)]
    assert "1 set" in get_log_message(caplog, "omitted_sets")


def test_prioritize_lifts_variants_with_chain(caplog):
    Path("shift.chain").write_text(
        "chain 1 1 900000 + 0 200000 1 900000 + 300000 500000 1\n200000\n\n"
    )
    assert get_top_genes(prioritize("rsid chr pos", "a 1 105001", chain="shift.chain")) == {
        "a": "Right"
    }
    assert "1 variant with shift.chain" in get_log_message(caplog, "variants_lifted")


@pytest.mark.parametrize(("assembly", "is_assumed"), [("hg38", False), (None, True)])
def test_prioritize_logs_assumption_only_without_assembly(assembly, is_assumed, caplog):
    genes = None if assembly else write_genes()
    assert prioritize("chr pos", "1 3774964", genes=genes, assembly=assembly)
    assert ("assembly_assumed" in get_log_codes(caplog)) == is_assumed


def test_prioritize_rejects_invalid_arguments():
    with expect_error("invalid_cell", "pip", "line 2"):
        prioritize("chr pos pip", "1 110001 35")
    with expect_error("no_usable_rows", "cs"):
        prioritize("chr pos cs", "1 110001 -1")
    with expect_error("invalid_value", "top"):
        prioritize("chr pos", "1 110001", top=0)
    with expect_error("missing_input", "assembly"):
        prioritize("chr pos", "1 110001", genes=None)


def test_prioritize_reports_best_link_of_samples(simulation_directory):
    genes = simulation_directory / "a.genes.bed"
    paths = {"a": simulation_directory / "a.ATAC.bed"}
    links = epitool.link(paths["a"], genes).to_pandas().query("distance > 5000").head(5)
    positions = (links["enhancer_start"] + links["enhancer_end"]) // 2
    variants = pd.DataFrame({"chr": links["enhancer_chrom"], "pos": positions})
    expected = epitool.link(paths["a"], genes, variants=variants, everything=True).to_pandas()
    expected = expected.set_index(["variant", "gene"])["score"].dropna()
    sheet = pd.DataFrame({"sample": ["a"], "name": "ATAC", "filename": str(paths["a"])})
    base = epitool.prioritize_genes(variants, genes=genes).to_pandas()
    for name, inputs in (("a.ATAC", {"peaks": paths["a"]}), ("a", {"samples": sheet})):
        table = epitool.prioritize_genes(variants, genes=genes, **inputs).to_pandas()
        scored = table.dropna(subset="link_score").set_index(["lead_variant", "gene"])
        assert scored["link_score"].to_dict() == expected.to_dict()
        assert set(scored["sample"]) == {name}
        assert f"linked in {name}" in scored["evidence"][scored["link_score"].idxmax()]
        assert list(table["probability"]) != list(base["probability"])


def test_prioritize_reports_links_of_other_variants(simulation_directory):
    files = {
        "peaks": simulation_directory / "a.ATAC.bed",
        "genes": simulation_directory / "a.genes.bed",
    }
    link = epitool.link(**files).to_pandas().query("distance > 5000").iloc[0]
    start = link["enhancer_start"]  # as a 1-based position, this is just outside the element
    columns = {"chr": link["enhancer_chrom"], "pos": [start, start + 100], "pip": [0.72, 0.18]}
    table = epitool.prioritize_genes(pd.DataFrame(columns).assign(cs=1), **files).to_pandas()
    row = table.set_index("gene").loc[link["gene"]]
    assert pd.isna(row["link_score"])
    assert "20% of the posterior is linked" in row["evidence"]


@pytest.mark.parametrize("is_lifted", [False, True])
def test_prioritize_ranks_known_red_cell_genes_first(data, is_lifted):
    path = data / "variants/MCHC.GRCh38.tsv.gz"
    chain = data / "chain/hg38ToHg19.over.chain.gz" if is_lifted else None
    top_genes = get_top_genes(epitool.prioritize_genes(path, chain=chain).to_arrow().to_pylist())
    assert set(top_genes) == set(pd.read_csv(path, sep="\t")["CredibleSet"])
    assert {"TMPRSS6", "TFR2", "ANK1", "TFRC"} <= set(top_genes.values())
