import pytest

from epitool.genome.assemblies import (
    ASSEMBLIES,
    get_assembly,
    infer_assembly_from_filename,
    infer_assembly_from_lengths,
    normalize_contig_name,
    resolve_assembly,
)
from tests.support import expect_error


@pytest.mark.parametrize(
    ("alias", "name", "species"),
    [
        ("GRCh38.p14", "hg38", "human"),
        ("b38", "hg38", "human"),
        ("GRCh37p13", "hg19", "human"),
        ("hs37d5", "hg19", "human"),
        ("T2T-CHM13v2.0", "hs1", "human"),
        ("GRCm38.p6", "mm10", "mouse"),
        ("BDGP6.46", "dm6", "fruit fly"),
        ("danRer11", "danrer11", "zebrafish"),
        ("MyStrain_p2", "mystrain_p2", None),
    ],
)
def test_get_assembly_resolves_alias(alias, name, species):
    assembly = get_assembly(alias)
    assert (assembly.name, assembly.species) == (name, species)


def test_get_assembly_finds_every_alias():
    for assembly in ASSEMBLIES.values():
        assert {get_assembly(name) for name in (assembly.name, *assembly.aliases)} == {assembly}


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [({"chr1": 248_387_328}, "hs1"), ({"chr2L": 23_513_712}, "dm6"), ({"chr1": 1000}, None)],
)
def test_infer_assembly_from_lengths(lengths, expected):
    assert infer_assembly_from_lengths(lengths) == expected


@pytest.mark.parametrize(
    ("name", "assembly"),
    [
        ("peaks.hg19ToHg38.bed", "hg38"),
        ("hg19_to_hg38.bed", "hg38"),
        ("x.hg38.liftOver.hg19.bed", "hg19"),
        ("x.mm10_liftedTo_GRCm39.bed", "mm39"),
        ("x.hg38_lifted_from_hg19.bed", "hg38"),
        ("x.lifted_from_hg19.bed", None),
        ("hg19to38.bed", None),
        ("hg19_top100.bed", "hg19"),
        ("peaks.dm6.bed", "dm6"),
        ("globin_HS1.bed", None),
        ("well_B38.bed", None),
        ("hg38ToHs1.bed", None),
        ("hg19_vs_hg38.bed", None),
        ("hg19/K562.GRCh38.p14.tsv.gz", "hg38"),
    ],
)
def test_infer_assembly_from_filename(name, assembly):
    assert infer_assembly_from_filename(name) == assembly


def test_normalize_contig_name_maps_mouse_accessions():
    assert [*map(normalize_contig_name, ["NC_000067.7", "NC_000085.6", "NC_000086.8"])] == [
        "1",
        "19",
        "X",
    ]


@pytest.mark.parametrize(
    "names",
    [("chr1", "1", "NC_000001.11"), ("chrM", "MT", "NC_012920.1"), ("chrX", "x", "NC_000023.10")],
)
def test_normalize_contig_name_merges_aliases(names):
    assert len(set(map(normalize_contig_name, names))) == 1
    assert normalize_contig_name("chr10") not in map(normalize_contig_name, names)


def test_resolve_assembly_accepts_aliases():
    assert resolve_assembly({"a": "GRCh37", "b": "hg19", "c": None}) == "hg19"
    assert resolve_assembly({"a": "GRCh38.p14", "b": "b38"}) == "hg38"


def test_resolve_assembly_rejects_conflict():
    with expect_error("assembly_mismatch", "a is hg19", "b is hg38"):
        resolve_assembly({"a": "GRCh37", "b": "hg38"})
