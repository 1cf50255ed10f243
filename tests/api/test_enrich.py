"""`enrich` on a simulated count matrix, and on real data."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

import epitool
from tests.support import expect_error, get_log_codes, parse_tsv, run_command

STARTS = 50_000 + 100_000 * np.arange(2_000)
GENES = pd.DataFrame({"chrom": "s1", "start": STARTS[::4], "end": STARTS[::4] + 30_000})
GENES = GENES.assign(name=[f"g{index}" for index in range(len(GENES))], strand="+")


@pytest.fixture
def counts():
    """Every 20th element is specific to sample "b", and each one after it to sample "c"."""
    generator = np.random.default_rng(0)
    means = generator.gamma(4, 200, (len(STARTS), 1)) * np.ones(3)
    means[0::20, 1] *= 10
    means[1::20, 2] *= 10
    table = pd.DataFrame({"chrom": "s1", "start": STARTS, "end": STARTS + 500})
    return table.assign(**dict(zip("abc", generator.poisson(means).T)))


def build_variants(trait, starts, pip=0.5):
    return pd.DataFrame({"chr": "s1", "pos": starts + 250, "trait": trait, "pip": pip})


def enrich(variants, counts):
    return epitool.compute_enrichment(variants, counts=counts, genes=GENES).to_pandas()


def test_enrich_command_ranks_specific_sample_first(counts):
    variants = pd.concat([build_variants("y", STARTS[1::40]), build_variants("x", STARTS[::40])])
    for name, table in {"variants": variants, "counts": counts, "genes": GENES}.items():
        table.to_csv(f"{name}.tsv", sep="\t", index=False)
    process = run_command(
        "enrich", "variants.tsv", "--counts", "counts.tsv", "--genes", "genes.tsv"
    )
    rows = parse_tsv(process.stdout)
    assert list(rows[0]) == [
        "trait",
        "sample",
        "enrichment",
        "z",
        "p_value",
        "fdr",
        "variant_count",
    ]
    significant = [row for row in rows if float(row["fdr"]) < 0.05]
    assert significant == [rows[0], rows[3]]
    assert [(row["trait"], row["sample"], row["variant_count"]) for row in significant] == [
        ("y", "c", "50"),
        ("x", "b", "50"),
    ]
    expected_fdr = false_discovery_control([float(row["p_value"]) for row in rows])
    assert [float(row["fdr"]) for row in rows] == pytest.approx(expected_fdr, rel=2e-3)


def test_enrich_ignores_row_order_repeats_and_other_traits(counts):
    variants = build_variants("x", STARTS[::30])
    others = [variants[::-1], variants[:9].assign(pip=0.1), build_variants("y", STARTS[::7])]
    expected = enrich(variants, counts).drop(columns="fdr")
    pd.testing.assert_frame_equal(
        enrich(pd.concat(others), counts)[:3].drop(columns="fdr"), expected
    )


def test_enrich_weights_variants_by_posterior(counts):
    variants = pd.concat(
        [build_variants("x", STARTS[::20], 0.01), build_variants("x", STARTS[1::100], 0.9)]
    )
    assert enrich(variants, counts)["sample"][0] == "c"


def test_enrich_returns_missing_values_outside_elements(counts, caplog):
    table = enrich(build_variants("x", STARTS[:9] + 5_000), counts)
    assert list(table["variant_count"]) == [0, 0, 0]
    assert table[["enrichment", "z", "p_value", "fdr"]].isna().all(axis=None)
    assert "few_loci" in get_log_codes(caplog)


def test_enrich_requires_two_samples(counts):
    with expect_error("too_few_samples", "'a'"):
        enrich(build_variants("x", STARTS), counts.drop(columns=["b", "c"]))


def test_enrich_finds_blood_lineages(data):
    path = data / "variants/blood_traits.finemapped.hg19.tsv.gz"
    table = epitool.compute_enrichment(path, data / "blood/samples.csv").to_pandas()
    first = table.groupby("trait")["sample"].first()
    assert set(first[["HCT", "HGB", "MCH", "MCHC", "MCV", "MEAN_RETIC_VOL", "RBC_COUNT"]]) == {
        "Ery"
    }
    assert set(first[["MPV", "PLT_COUNT"]]) == {"Mega"}
    assert first["LYMPH_COUNT"] in ("B", "CD4", "NK")
