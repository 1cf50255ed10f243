"""Contact maps against hictkpy and dense matrices, and their use in ABC against ABC's output."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import epitool
from epitool.features.contact_models import (
    AVERAGE_POWER_LAW,
    REFERENCE_POWER_LAW,
    adjust_contacts,
    scale_contacts,
)
from epitool.formats.contact_maps import ContactFile
from epitool.genome.intervals import Intervals
from epitool.sample.contact_map import ContactMap
from tests import screens
from tests.sample.synthetic import write_rows
from tests.support import expect_error, get_log_codes

hictkpy = pytest.importorskip("hictkpy")

BIN_COUNT = 640
MASKED_BINS = slice(300, 360)


def simulate_counts(depth=3000):
    """Return a symmetric matrix with a power-law decay, a bias per bin and an unmappable range."""
    rng = np.random.default_rng(0)
    bins = np.arange(BIN_COUNT)
    bias = rng.uniform(0.5, 2, BIN_COUNT)
    bias[MASKED_BINS] = 0
    upper = np.triu(rng.poisson(depth * np.outer(bias, bias) / (1 + abs(bins - bins[:, None]))))
    return upper + np.triu(upper, 1).T


def write_map(path, counts, resolution=5000, contig="9"):
    """Write `counts` for one contig, after another contig, so that its bins have an offset."""
    lengths = {"1": 7 * resolution - 1, contig: len(counts) * resolution}
    rows, columns = np.nonzero(np.triu(counts))
    pixels = {"bin1_id": rows + 7, "bin2_id": columns + 7, "count": counts[rows, columns]}
    module = hictkpy.hic if str(path).endswith(".hic") else hictkpy.cooler
    writer = module.FileWriter(path, lengths, resolution, compression_lvl=1)
    writer.add_pixels(pa.table(pixels))
    writer.finalize()
    return path


def read_dense(contact_map, contig, bins):
    rows, columns = (grid.ravel() * contact_map.resolution for grid in np.meshgrid(bins, bins))
    sites = Intervals((contig,), np.zeros(len(rows), int), rows, rows + 1)
    return contact_map.look_up_contacts(sites, columns).reshape(len(bins), -1)


def normalize_dense(matrix):
    """Divide by the mean row sum, and replace the diagonal by its larger neighbor."""
    sums = matrix.sum(axis=1)
    matrix = matrix / sums[sums > 0].mean()
    adjacent = np.diag(matrix, 1)
    np.fill_diagonal(matrix, np.maximum(np.append(adjacent, 0), np.append(0, adjacent)))
    return np.where(np.outer(sums > 0, sums > 0), matrix, np.nan)


@pytest.fixture(scope="module")
def map_path(tmp_path_factory):
    return write_map(tmp_path_factory.mktemp("contacts") / "map.cool", simulate_counts())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample")
    screens.write_sample(screens.simulate_sample(("chr9", "chr10")), directory)
    return directory / "DNase.bed", directory / "genes.bed"


@pytest.mark.parametrize("suffix", ["cool", "hic"])
def test_pixels_equal_written_counts(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("epitool.formats.contact_maps._QUERY_ROW_COUNT", 70)
    counts = simulate_counts()[:200, :200]
    matrix = np.zeros(counts.shape)
    for pixels in ContactFile(write_map(tmp_path / f"m.{suffix}", counts), 5000).iter_pixels("9"):
        np.add.at(matrix, (pixels.rows, pixels.columns), pixels.counts)
    np.testing.assert_array_equal(matrix, np.triu(counts))


@pytest.mark.parametrize("resolution", [1000, 5000, 10_000])
def test_unbalanced_map_matches_dense_balancing(resolution, tmp_path):
    counts = simulate_counts()[:400, :400]
    contact_map = ContactMap(write_map(tmp_path / "m.cool", counts, resolution))
    pool_size = contact_map.resolution // resolution
    bin_count = len(counts) // pool_size
    upper = np.triu(counts).reshape(bin_count, pool_size, bin_count, pool_size).sum(axis=(1, 3))
    matrix = (upper + np.triu(upper, 1).T).astype(float)
    for _ in range(100):
        sums = np.sqrt(np.maximum(matrix.sum(axis=1), 1e-30))
        matrix /= np.outer(sums, sums)
    expected = normalize_dense(matrix) * 5000 / contact_map.resolution
    actual = read_dense(contact_map, "chr9", np.arange(bin_count))
    np.testing.assert_allclose(actual, expected, rtol=0.02)


@pytest.mark.parametrize(
    ("name", "contig"), [("K562.chr22.GRCh38.5kb.cool", "chr22"), ("test_chr22.hic", "22")]
)
def test_real_pixels_equal_hictkpy(data, name, contig):
    path = data / "hic" / name
    batches = list(ContactFile(path, 5000).iter_pixels(contig))
    actual = pd.DataFrame(np.hstack(batches).T).sort_values([0, 1]).to_numpy() * [5000, 5000, 1]
    expected = hictkpy.File(path, 5000).fetch(contig, join=True).to_df()
    np.testing.assert_array_equal(actual, expected[["start1", "start2", "count"]])


def test_stored_weights_equal_hictkpy_normalization(data, monkeypatch):
    monkeypatch.setattr("epitool.sample.contact_map.RESOLUTION", 25_000)
    path = data / "hic/test_chr22.hic"
    matrix = hictkpy.File(path, 25_000).fetch("22", normalization="KR").to_numpy()
    bins = np.arange(1200, 1400)
    expected = normalize_dense(np.nan_to_num(matrix))[np.ix_(bins, bins)]
    np.testing.assert_allclose(read_dense(ContactMap(path), "chr22", bins), expected, rtol=1e-5)


def test_contact_adjustment_reproduces_abc_example(data):
    rows = pd.read_csv(data / "hic/ABC.with-hic.threshold0.027.tsv.gz", sep="\t")
    distance = rows["distance"].to_numpy()
    adjusted = adjust_contacts(rows["hic_contact"], distance)
    columns = {
        "powerlaw_contact": AVERAGE_POWER_LAW(distance),
        "powerlaw_contact_reference": REFERENCE_POWER_LAW(distance),
        "hic_contact_pl_scaled": scale_contacts(rows["hic_contact"], distance),
        "hic_pseudocount": adjust_contacts(0, distance),
        "hic_contact_pl_scaled_adj": adjusted,
    }
    for name, values in columns.items():
        np.testing.assert_allclose(values, rows[name], rtol=0, atol=1e-5, err_msg=name)
    # The file lists only the links, so a gene's denominator is recovered from its printed scores.
    distal = rows[~rows["isSelfPromoter"]]
    totals = distal.groupby("TargetGene")[["ABC.Score.Numerator", "ABC.Score"]].transform("sum")
    denominators = totals["ABC.Score.Numerator"] / totals["ABC.Score"]
    scores = distal["activity_base"] * adjusted[distal.index] / denominators
    np.testing.assert_allclose(scores, distal["ABC.Score"], rtol=0, atol=1e-5)


def test_abc_scores_with_map_match_brute_force(files, map_path):
    options = {"model": "abc", "everything": True, "expression": write_expression(files)}
    without_map = epitool.link(*files, **options).to_pandas()
    links = epitool.link(*files, contacts=map_path, **options).to_pandas()
    distance = links["distance"].to_numpy()
    is_own_promoter = without_map["score"] == 1
    links["activity"] = without_map["score"] / AVERAGE_POWER_LAW(distance)
    coverage = (links["contact"] * is_own_promoter).groupby(links["gene"]).transform("sum")
    observed = np.where(coverage >= 0.01, links["contact"].fillna(0), AVERAGE_POWER_LAW(distance))
    links["ratio"] = links["score"] / (links["activity"] * adjust_contacts(observed, distance))
    # Within a gene, the score is proportional to activity times adjusted contact.
    has_promoter = is_own_promoter.groupby(links["gene"]).transform("any")
    is_tested = has_promoter & ~is_own_promoter & (links["activity"] > 0)
    ratios = links[is_tested].groupby("gene")["ratio"]
    assert (coverage[is_tested] < 0.01).any() and (coverage[is_tested] > 0.01).any()
    np.testing.assert_allclose(ratios.max(), ratios.min(), rtol=2e-3)
    np.testing.assert_allclose(links[~has_promoter].groupby("gene")["score"].sum(), 1, rtol=1e-3)


def write_expression(files):
    genes = pd.read_csv(files[1], sep="\t", header=None)[3]
    return write_rows("rna.tsv", genes, 100.5)


def test_regulation_only_prints_contact(files, map_path):
    links = epitool.link(*files, contacts=map_path).to_pandas()
    pd.testing.assert_frame_equal(links.drop(columns="contact"), epitool.link(*files).to_pandas())
    is_mapped = links["enhancer_chrom"] == "chr9"
    assert links["contact"][~is_mapped].isna().all()
    rows = links[is_mapped]
    matrix = read_dense(ContactMap(map_path), "chr9", np.arange(BIN_COUNT))
    midpoints = (rows["enhancer_start"] + rows["enhancer_end"]) // 2
    expected = matrix[midpoints // 5000, rows["promoter_start"] // 5000]
    np.testing.assert_allclose(rows["contact"], expected, rtol=1e-4)


def test_abc_with_map_uses_hic_threshold(files, map_path, caplog):
    scores = epitool.link(*files, model="abc", contacts=map_path).to_pandas()["score"]
    assert 0.021 <= scores.min() < 0.022
    assert "unmapped_chromosomes" in get_log_codes(caplog)


def test_sparse_map_is_not_used(files, tmp_path, caplog):
    path = write_map(tmp_path / "sparse.cool", simulate_counts(depth=0.2))
    assert epitool.link(*files, contacts=path).to_pandas()["contact"].isna().all()
    assert "sparse_contacts" in get_log_codes(caplog)


def test_invalid_maps_are_rejected(files, tmp_path, map_path):
    counts = simulate_counts()[:20, :20]
    truncated_path = tmp_path / "truncated.cool"
    truncated_path.write_bytes(map_path.read_bytes()[:5000])
    for path, code in (
        (files[0], "wrong_file_type"),
        (truncated_path, "wrong_file_type"),
        (tmp_path / "absent.cool", "file_not_found"),
        (write_map(tmp_path / "coarse.cool", counts, 100_000), "unsupported_resolution"),
        (write_map(tmp_path / "other.cool", counts, contig="2L"), "no_shared_contigs"),
    ):
        with expect_error(code, path.name):
            epitool.link(*files, contacts=path)


def test_map_of_other_assembly_is_rejected(data):
    peaks = data / "abc/K562.chr22.GRCh38.atac.narrowPeak.gz"
    with expect_error("assembly_mismatch", "test_chr22.hic"):
        epitool.link(peaks, contacts=data / "hic/test_chr22.hic")
