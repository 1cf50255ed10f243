"""`attribute` and `predict --variants`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import epitool
from epitool.formats.genomes import open_genome
from epitool.genome import dna
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.layers import encode_channels
from epitool.models.neural.mutagenesis import compute_substitution_effects
from epitool.models.neural.plain_module import convert_to_plain_module
from epitool.predictor.allele_effects import apply_allele
from examples.motif_network import MotifNetwork
from tests.models.neural.helpers import (
    ODD_SHAPE,
    PLAIN,
    REQUIRES_CUDA,
    UNPOOLED_SHAPE,
    make_network_and_batches,
)
from tests.support import (
    MOTIFS,
    NETWORKS,
    build_planted_store,
    expect_error,
    get_log_codes,
    get_log_message,
    parse_tsv,
    run_command,
    train_tiny,
)

BASES = list("ACGT")
VCF_HEADER = "##fileformat=VCFv4.3\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


@pytest.fixture(scope="module")
def planted_store(tmp_path_factory):
    store = build_planted_store(tmp_path_factory.mktemp("planted"), {"a": 3000})
    network = {"kernels": 16, "kernel_width": 12, "learning_rate": 5e-3, "epochs": 8}
    train_tiny(store, "a", network=network | {"batch_size": 50}, name="run")
    return store


@pytest.fixture
def positive_rows(planted_store, monkeypatch):
    """The 0-based rows of five held-out positive pairs."""
    monkeypatch.setenv("EPITOOL_STORE", str(planted_store))
    dataset = epitool.PairDataset(subset="test")
    return dataset.rows[dataset.labels == 1][:5]


@pytest.fixture
def pair_table(planted_store):
    return pd.read_csv(planted_store.with_name("a.tsv"), sep="\t")


@pytest.fixture
def genome_path(planted_store):
    return planted_store.with_name("genome.fa")


@torch.no_grad()
def mutate_by_brute_force(module, windows):
    reference = module(*(encode_channels(window[None]) for window in windows))
    effects = []
    for anchor, window in enumerate(windows):
        batches = [codes.repeat(4 * len(window), 1) for codes in windows]
        for position in range(len(window)):
            batches[anchor][4 * position : 4 * position + 4, position] = torch.tensor([1, 2, 4, 8])
        effects.append((module(*map(encode_channels, batches)) - reference).reshape(-1, 4).numpy())
    return effects


@pytest.mark.parametrize(
    "hardware", [PLAIN, pytest.param(Hardware("cuda", "fp32", "plain"), marks=REQUIRES_CUDA)]
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, ODD_SHAPE | {"lengths": (101, 47), "kernels": 12}) for name in NETWORKS),
        ("cnn", UNPOOLED_SHAPE),
        ("cnn", ODD_SHAPE | {"kernel_width": 4, "pool": 10}),
        ("cnn", ODD_SHAPE | {"kernel_width": 40, "pool": 20}),
    ],
)
def test_substitution_effects_equal_brute_force(name, shape, hardware):
    network, [(enhancers, promoters, _), *_] = make_network_and_batches(shape, name, 2)
    windows = enhancers[1], promoters[1]  # with scattered Ns
    network.eval().to(hardware.device)
    _, *actual = compute_substitution_effects(network, hardware, [w.numpy() for w in windows])
    expected = mutate_by_brute_force(convert_to_plain_module(network.cpu()), windows)
    for actual_effects, expected_effects in zip(actual, expected):
        assert abs(expected_effects).max() > 1e-4
        np.testing.assert_allclose(actual_effects, expected_effects, atol=2e-6)


def test_largest_effects_lie_on_planted_motifs(positive_rows, caplog):
    for row in positive_rows:
        effects = epitool.compute_attributions("run", pair=row + 1).to_pandas()
        assert effects["element"].value_counts().tolist() == [120, 80]
        for (_, window), motif in zip(effects.groupby("element"), MOTIFS):
            start = "".join(window["ref"]).index(motif)
            largest = np.argsort(window[BASES].to_numpy().sum(1))[:3]
            assert set(largest) <= set(range(start, start + len(motif)))
    assert "chance" in get_log_message(caplog, "model_skill")


def test_table_file_and_stored_pair_agree_with_module(positive_rows, pair_table, genome_path):
    stored = epitool.compute_attributions("run", pair=positive_rows[1] + 1).to_pandas()
    epitool.export_model("run", "model.epitool")
    pairs = pair_table.iloc[positive_rows[:2]]
    effects = epitool.compute_attributions("model.epitool", pairs, genome=genome_path).to_pandas()
    second = effects[effects["pair"] == 2].reset_index(drop=True)
    pd.testing.assert_frame_equal(second.drop(columns="pair"), stored.drop(columns="pair"))
    genome = open_genome(genome_path)
    for base in stored.itertuples():
        assert base.ref == dna.decode(
            genome.fetch_range(base.chrom, base.position - 1, base.position)
        )
        assert getattr(base, base.ref) == 0
    windows = torch.tensor(dna.encode("".join(stored["ref"]).encode())).split([120, 80])
    expected = mutate_by_brute_force(epitool.load_torch_module("run"), windows)
    np.testing.assert_allclose(stored[BASES], np.concatenate(expected), atol=1e-4)


def test_user_module_without_skill_gets_effects_and_warning(positive_rows, caplog):
    network = epitool.NetworkSettings(epochs=1, learning_rate=1e-9)
    epitool.train(MotifNetwork, epitool.Training(name="own"), network=network)
    with expect_error("missing_factory"):
        epitool.compute_attributions("own", pair=1)
    effects = epitool.compute_attributions("own", pair=1, model=MotifNetwork).to_pandas()
    windows = torch.tensor(dna.encode("".join(effects["ref"]).encode())).split([120, 80])
    expected = mutate_by_brute_force(epitool.load_torch_module("own", model=MotifNetwork), windows)
    np.testing.assert_allclose(effects[BASES], np.concatenate(expected), atol=1e-5)
    assert "low_skill" in get_log_codes(caplog)


def test_command_prints_effects_and_draws_plot(positive_rows, tmp_path):
    process = run_command("attribute", "run", "--cell=a", "--pair=3", "--plot=effects.svg")
    assert len(parse_tsv(process.stdout)) == 200 and "chance" in process.stderr
    assert "Promoter window on chr3" in (tmp_path / "effects.svg").read_text()


def test_attribute_rejects_invalid_requests(positive_rows, pair_table):
    with expect_error("missing_input"):
        epitool.compute_attributions("run")
    with expect_error("out_of_range", "3,000"):
        epitool.compute_attributions("run", pair=0)
    with expect_error("conflicting_options", "3,000"):
        epitool.compute_attributions("run", pair_table, plot="effects.png")
    with expect_error("unsupported_model", "contact"):
        epitool.compute_attributions("contact", pair_table)


def write_vcf(path, records):
    path.write_text(VCF_HEADER + "".join("\t".join(map(str, r)) + "\t.\t.\t.\n" for r in records))
    return path


def test_variant_that_destroys_motif_lowers_score(positive_rows, pair_table, tmp_path, caplog):
    effects = epitool.compute_attributions("run", pair=positive_rows[0] + 1).to_pandas()
    sequence = "".join(effects["ref"])
    start = sequence.index(MOTIFS[0])
    chrom = effects["chrom"][0]
    positions = effects["position"]
    alts = [base for base in BASES if base != sequence[start + 5]]
    records = [
        (
            chrom,
            positions[start - 1],
            "deletion",
            sequence[start - 1 : start + 12],
            sequence[start - 1],
        ),
        (chrom, positions[start + 5], "rs1", sequence[start + 5].lower(), ",".join([*alts, "*"])),
        (chrom[3:], positions[199], ".", sequence[199], "A" if sequence[199] != "A" else "C"),
        (chrom, positions[199] + 1, "outside", "A", "C"),
    ]
    variants = write_vcf(tmp_path / "variants.vcf", records)
    result = epitool.predict("run", pair_table, variants=variants).to_pandas()
    assert list(result)[-4:] == ["variant", "ref_score", "alt_score", "delta"]
    assert result["variant"][:4].tolist() == ["deletion", *(f"rs1:{alt}" for alt in alts)]
    assert len(result) == 5 and result["delta"][0] < -0.5 and abs(result["delta"][4]) < 0.1
    logits = torch.tensor(result[["ref_score", "alt_score"]].to_numpy()).logit().numpy()
    assert np.diff(logits)[1:4, 0] == pytest.approx(effects.loc[start + 5, alts].tolist(), abs=1e-4)
    assert "5 of 6" in get_log_message(caplog, "allele_counts")
    assert {"unsupported_alleles", "model_skill"} <= set(get_log_codes(caplog))


def test_variants_are_checked_against_genome(positive_rows, pair_table):
    base = epitool.compute_attributions("run", pair=1).to_pandas().iloc[7]
    wrong_base = "A" if base["ref"] != "A" else "C"
    variants = pd.DataFrame(
        {
            "chr": [base["chrom"]],
            "position": base["position"],
            "ref": wrong_base,
            "alt": base["ref"],
        }
    )
    with expect_error("reference_mismatch", f"{base['chrom']}:{base['position']}"):
        epitool.predict("run", pair_table, variants=variants)
    assert epitool.predict("run", pair_table[1:], variants=variants).to_arrow().num_rows == 0
    with expect_error("conflicting_options"):
        epitool.predict("run", variants=variants)
    with expect_error("unsupported_model"):
        epitool.predict("contact", pair_table, variants=variants)


@pytest.mark.parametrize(
    ("position", "ref", "alt", "expected"),
    [
        (5, "C", "T", "CTCCGGGG"),
        (5, "CCC", "C", "AACCGGGG"),
        (5, "C", "CTT", "TTCCGGGG"),
        (9, "GGG", "G", "CCCCGGTT"),
        (9, "G", "GAAA", "CCCCGGAA"),
        (2, "AACC", "A", "AACCGGGG"),
        (11, "GTTTT", "A", "CCCCGGGA"),
    ],
)
def test_apply_allele_keeps_window_centre(tmp_path, position, ref, alt, expected):
    (tmp_path / "genome.fa").write_text(">chr1\nAAAACCCCGGGGTTTT\n")
    codes = apply_allele(
        open_genome(tmp_path / "genome.fa"), "chr1", range(4, 12), position, ref, alt
    )
    assert dna.decode(codes) == expected


def test_real_variants_match_genome(data):
    pairs = pd.read_csv(data / "targetfinder/pairs/K562.csv.gz").query("enhancer_chrom == 'chr20'")
    genome = data / "genome/GRCh37.chr20.fa.gz"
    variants = pd.read_csv(data / "variants/blood_traits.finemapped.hg19.tsv.gz", sep="\t")
    variants = variants.query("chr == 'chr20'").rename(columns={"var": "variant"})
    variants[["ref", "alt"]] = variants["variant"].str.extract(r"_(\w+)_(\w+)$")
    epitool.convert(pairs, cells="K562", genome=genome)
    factory = partial(MotifNetwork, 4)
    [row] = epitool.train(factory, network=epitool.NetworkSettings(epochs=1))
    options = {"genome": genome, "model": factory}
    result = epitool.predict(row["run"], pairs, variants=variants, **options).to_pandas()
    assert (len(result), result["variant"].nunique()) == (406, 158)
    with expect_error("reference_mismatch"):
        epitool.predict(row["run"], pairs, variants=variants.eval("pos = pos - 1"), **options)
