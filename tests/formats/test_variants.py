from pathlib import Path

import pytest

from epitool.formats.variants import read_variants
from tests.support import expect_error, get_log_message

VCF_HEADER = "##fileformat=VCFv4.2\n{}#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


def parse_variants(text, name="variants.txt"):
    Path(name).write_text(text)
    return read_variants(name)


def to_tuples(variants):
    return list(zip(variants.name, variants.intervals.start, variants.intervals.end))


@pytest.mark.parametrize(
    "text",
    [
        VCF_HEADER.format("") + "chr1\t500\trs1\tA\tG\t.\t.\t.\n",
        "chr1\t499\t500\trs1\n",
        "1\t500\trs1\n",
        "chr,pos_hg19,id\n1.0,500.0,rs1\n",
        "SNP,CHR,BP,P\nrs1,1,500,1e-9\n",
        "chromosome\tbase_pair_location\trsid\n1\t500\trs1\n",
        "chr\tstart\tend\trsid\nchr1\t499\t500\trs1\n",
        "Chr\tStart\tEnd\tID\nchr1\t500\t500\trs1\n",
        "chromosome\tstart\tend\tvariant\tchr\tposition\nchr1\t499\t500\trs1\tchr1\t499\n",
        "chr\tstart\tend\tpos\tsnp\nchr1\t100\t9000\t500\trs1\n",
    ],
)
def test_read_variants_parses_each_schema(text):
    variants = parse_variants(text)
    assert to_tuples(variants) == [("rs1", 499, 500)]
    assert variants.intervals.get_chromosomes() == {"1"}


def test_read_variants_infers_one_based_start_from_names():
    variants = parse_variants("varID_hg38\tchr\tstart\tend\nchr1_500_A_G\tchr1\t500\t501\n")
    assert to_tuples(variants) == [("chr1_500_A_G", 499, 500)]
    assert variants.assembly == "hg38"


def test_read_variants_ignores_names_of_other_assembly():
    variants = parse_variants("variant_hg19\tchr\tstart\tend\n1:77_A_G\tchr1\t499\t500\n")
    assert to_tuples(variants) == [("1:77_A_G", 499, 500)]
    assert variants.assembly is None


def test_read_variants_spans_reference_allele():
    variants = parse_variants(VCF_HEADER.format("") + "chr1\t500\t.\tACGT\tA\t.\t.\t.\n")
    assert to_tuples(variants) == [("chr1:500:ACGT:A", 499, 503)]


@pytest.mark.parametrize(
    "line", ["##contig=<ID=1,length=249250621>\n", "##reference=file:///genomes/GRCh37.fa\n"]
)
def test_read_variants_prefers_vcf_header_to_file_name(line):
    text = VCF_HEADER.format(line) + "1\t500\trs1\tA\tG\t.\t.\t.\n"
    assert parse_variants(text, "calls.hg38.vcf").assembly == "hg19"


def test_read_variants_drops_duplicate_and_unmapped_rows(caplog):
    variants = parse_variants("chr\tpos\tgene\n1\t500\tA\n1\t500\tB\nNA\tNA\tC\n2\t9\tD\n")
    assert to_tuples(variants) == [("1:500", 499, 500), ("2:9", 8, 9)]
    assert "1 row" in get_log_message(caplog, "variants_without_position")


def test_read_variants_rejects_names_without_positions():
    with expect_error("missing_position", "'rs1'"):
        parse_variants("rsid\nrs1\nrs2\n")


def test_read_variants_parses_positions_from_names():
    variants = parse_variants("variant_id\tgene_id\nchr1_500_A_G_b38\tENSG01\n")
    assert to_tuples(variants) == [("chr1_500_A_G_b38", 499, 500)]
    assert variants.assembly == "hg38"


PGS_HEADER = "#genome_build=GRCh37\n#HmPOS_build=GRCh38\nrsID,chr_name,chr_position,hm_chr,hm_pos\n"


@pytest.mark.parametrize(
    "header",
    [
        PGS_HEADER,
        "rsid,chr,pos,chr_hg38,pos_hg38\n",
        "rsid,chromosome,base_pair_location,hm_chrom,hm_pos\n",
        "rsid,chr_b37,bp_b37,chr,bp\n",
    ],
)
def test_read_variants_selects_position_column_by_assembly(header):
    Path("two.csv").write_text(header + "rs1,1,500,2,900\n")
    for assembly, expected in {"hg19": ("1", 499), "hg38": ("2", 899)}.items():
        intervals = read_variants("two.csv", assembly).intervals
        assert (intervals.chrom[0], intervals.start[0]) == expected
    with expect_error("ambiguous_column", "`assembly`"):
        read_variants("two.csv")


def test_read_variants_rejects_conflicting_position_columns():
    assert to_tuples(parse_variants("snp,chr,pos,bp\nrs1,1,500,500\n")) == [("rs1", 499, 500)]
    with expect_error("ambiguous_column", "pos, bp"):
        parse_variants("snp,chr,pos,bp\nrs1,1,500,900\n")


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ("1 500 A G", "1:500"),
        ("1 500 500 A G het", "1:500"),
        ("1 500 500 A G rs1", "rs1"),
        ("1 500 500 A/G + rs1", "rs1"),
    ],
)
def test_read_variants_does_not_use_alleles_as_names(row, name):
    assert to_tuples(parse_variants(row + "\n")) == [(name, 499, 500)]


def test_read_variants_drops_haplotypes(caplog):
    rows = "1\t500\trs1\n1;1\t7;9\trs2; rs3\n1 x 2\t7 x 9\trs4 x rs5\n"
    assert to_tuples(parse_variants("CHR_ID\tCHR_POS\tSNPS\n" + rows)) == [("rs1", 499, 500)]
    assert "2 rows" in get_log_message(caplog, "variants_multiple_positions")


@pytest.mark.parametrize(
    "text",
    [
        "1\trs1\t0\t500\tG\tA\n0\trs2\t0\t0\tG\tA\n1\trs1\t0\t500\tG\tA\n",  # .bim
        "1 rs1 0.25 500\n",  # .map
        "rs1 1 500\n",  # MAGMA's SNP locations
        "marker_id,Chr_number,Coordinate,n\nrs1,1,500,7\n",
        "lead\twhere\nrs1\tchr1:500\n",
        "## VEP\n#Uploaded_variation\tLocation\tAllele\nrs1\t1:500\tG\nrs1\t1:500\tG\n",
        "#Uploaded_variation\tLocation\tAllele\nrs1\t1:500-500\tG\n",
        "rsid chromosome position\nrs1 01 500\n",  # FINEMAP
    ],
)
def test_read_variants_finds_columns_by_values(text):
    variants = parse_variants(text)
    assert to_tuples(variants) == [("rs1", 499, 500)]
    assert variants.intervals.get_chromosomes() == {"1"}


def test_read_variants_reads_vep_spans_scaffolds_and_assembly():
    variants = parse_variants(
        "## assembly version GRCh37.p13\n#Uploaded_variation\tLocation\tAllele\n"
        "1_501_TC/-\t1:501-502\t-\nrs2\t1:900\tA\nrs3\tGL000194.1:70\tA\n"
    )
    assert to_tuples(variants) == [("1_501_TC/-", 500, 502), ("rs2", 899, 900), ("rs3", 69, 70)]
    assert variants.assembly == "hg19"


def test_read_variants_reads_list_of_locations():
    assert to_tuples(parse_variants("chr1:500\n2:900:A:G\n")) == [
        ("chr1:500", 499, 500),
        ("2:900:A:G", 899, 900),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1 501 502 TC -\n1 701 703 TCA -\n1 900 900 - AT\n",  # ANNOVAR
        "Chr Start End Ref Alt\n1 501 502 TC -\n1 701 703 TCA -\n1 900 900 - AT\n",
        "1 501 502 TC/- +\n1 701 703 TCA/- +\n1 901 900 -/AT +\n",  # VEP's input
        "1 500 502 TC -\n1 700 703 TCA -\n1 899 900 A G\n",  # BED
    ],
)
def test_read_variants_infers_origin_of_indels_from_alleles(text):
    spans = [row[1:] for row in to_tuples(parse_variants(text))]
    assert spans == [(500, 502), (700, 703), (899, 900)]


def test_read_variants_spans_symbolic_alleles(caplog):
    rows = [
        "chr1 0 telomere N .[chr1:2001[ . . SVTYPE=BND",
        "chr1 500 del N <DEL> . . CIEND=-5,5;END=900",
        "chr1 500 dup N <DUP:TANDEM> . . SVLEN=100",
        "chr1 500 ins N <INS> . . SVLEN=100",
    ]
    text = VCF_HEADER.format("") + "\n".join(rows).replace(" ", "\t")
    expected = [("del", 500, 900), ("dup", 500, 600), ("ins", 499, 500)]
    assert to_tuples(parse_variants(text)) == expected
    assert "1 row" in get_log_message(caplog, "variants_without_position")


def test_read_variants_keeps_rows_on_request():
    Path("sets.csv").write_text("v,trait\n1:500:A:G,height\nNA,none\n1:500:A:G,weight\n")
    variants = read_variants("sets.csv", keeps_rows=True)
    assert variants[[1]].table.columns[1].to_pylist() == ["weight"]
