"""The public data sets: the URL and the checksum of each file, by its local name."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote

type UrlsByName = dict[str, str]

_GITHUB = "https://raw.githubusercontent.com"
_TARGETFINDER = f"{_GITHUB}/shwhalen/targetfinder/114e927a511f8396ca17292597d107494818e40f"
_BENCHMARK = f"{_GITHUB}/EngreitzLab/CRISPR_comparison/e34b78d489aa8535ae49384abd1fc64ced8ffe3c"
_ABC_REPOSITORY = f"{_GITHUB}/broadinstitute/ABC-Enhancer-Gene-Prediction"
_ABC = f"{_ABC_REPOSITORY}/36e212e9eaa8da35a2f46e7a2a95922ecfc86be5"
_SCE2G = f"{_GITHUB}/EngreitzLab/scE2G/db9df92d59413ef4fd1e89261507e692a434f3f8"
_UCSC = "https://hgdownload.soe.ucsc.edu/goldenPath"
_JASPAR = "https://expdata.cmmt.ubc.ca/JASPAR/downloads/UCSC_tracks"

DATASET_URLS: dict[str, UrlsByName] = {
    "speid": {
        "all_sequence_data.h5": "https://genome.compbio.cs.cmu.edu/~sss1/SPEID/all_sequence_data.h5"
    },
    "hg19": {"hg19.2bit": f"{_UCSC}/hg19/bigZips/hg19.2bit"},
    "hg38": {"hg38.2bit": f"{_UCSC}/hg38/bigZips/hg38.2bit"},
    "chains": {
        "chain/hg38ToHg19.over.chain.gz": f"{_UCSC}/hg38/liftOver/hg38ToHg19.over.chain.gz",
        "chain/hg19ToHg38.over.chain.gz": f"{_UCSC}/hg19/liftOver/hg19ToHg38.over.chain.gz",
    },
    "genes": {
        "genes/CollapsedGeneBounds.hg38.bed.gz": (
            f"{_BENCHMARK}/resources/genome_annotations/CollapsedGeneBounds.hg38.bed"
        ),
        "genes/CollapsedGeneBounds.hg19.bed.gz": (
            f"{_ABC}/reference/hg19/CollapsedGeneBounds.hg19.bed"
        ),
        "genes/gene_classes.tsv.gz": (
            f"{_SCE2G}/resources/external_features/"
            "gene_promoter_class_RefSeqCurated.170308.bed.CollapsedGeneBounds.hg38.TSS500bp.tsv"
        ),
    },
    "eqtl": {
        "annotation/gencode.v19.TSS.gff.gz": (
            f"{_GITHUB}/shwhalen/targetfinder/71786e9661c9c00a1ad88366a5066df93633e663"
            "/expression/gencode.v19.TSS.notlow.gff.gz"
        ),
        "variants/eQTLCatalogue.PIP0.5.GRCh38.tsv.gz": (
            f"{_GITHUB}/anderssonlab/scE2G_analysis/606512182947397ae3fdf22f8c3b345e667c1180"
            "/3.Benchmarking/eQTL/eQTL_Catalogue_v7/results/2024_1003_fine_tissues"
            "/eQTL_catalogue_v7.processed.PIP0.5.tsv.gz"
        ),
    },
    "crispr": {
        "crispr/K562.GRCh38.tsv.gz": (
            f"{_BENCHMARK}/resources/crispr_data/"
            "EPCrisprBenchmark_combined_data.training_K562.GRCh38.tsv.gz"
        )
    },
}
# The sources of the built-in data that no other data set includes.
BUILTIN_SOURCE_URLS: UrlsByName = {
    "mouse/genes.mm10.vM25.bed.gz": (
        f"{_ABC_REPOSITORY}/2cb57163c70aee41044e116aa5f0b8d6d70c5a32"
        "/reference/mm10_vM25/gencode.vM25.protein_coding.genes.bed"
    ),
    "mouse/genes.mm39.vM35.bed.gz": (
        f"{_ABC_REPOSITORY}/e4f3ec0797ba2bcda348e937d1e441651e3f2406"
        "/reference/mm39_vM35/gencode.vM35.protein_coding.genes.bed"
    ),
    "expression/57epigenomes.RPKM.pc.gz": (
        "https://egg2.wustl.edu/roadmap/data/byDataType/rna/expression/57epigenomes.RPKM.pc.gz"
    ),
}
# Every match of JASPAR's CTCF motif in hg19.
CTCF_MATCHES_URL = f"{_JASPAR}/2018/hg19/tsv/MA0139.1.tsv.gz"

TARGETFINDER_CELLS = ("GM12878", "HeLa-S3", "HUVEC", "IMR90", "K562", "NHEK")
# The tracks that the shipped models were trained on.
CORE_TRACKS = {
    "GM12878": {
        "CTCF": "wgEncodeAwgTfbsBroadGm12878CtcfUniPk.narrowPeak.gz",
        "DNase-seq": "wgEncodeAwgDnaseUwdukeGm12878UniPk.narrowPeak.gz",
        "H3K27ac": "wgEncodeBroadHistoneGm12878H3k27acStdPk.broadPeak.gz",
        "H3K4me3": "wgEncodeBroadHistoneGm12878H3k04me3StdPkV2.broadPeak.gz",
        "POLR2A": "wgEncodeAwgTfbsHaibGm12878Pol2Pcr2xUniPk.narrowPeak.gz",
        "RAD21": "wgEncodeAwgTfbsHaibGm12878Rad21V0416101UniPk.narrowPeak.gz",
    },
    "HeLa-S3": {
        "CTCF": "wgEncodeAwgTfbsBroadHelas3CtcfUniPk.narrowPeak.gz",
        "DNase-seq": "wgEncodeAwgDnaseUwdukeHelas3UniPk.narrowPeak.gz",
        "H3K27ac": "wgEncodeBroadHistoneHelas3H3k27acStdPk.broadPeak.gz",
        "H3K4me3": "wgEncodeBroadHistoneHelas3H3k4me3StdPk.broadPeak.gz",
        "POLR2A": "wgEncodeAwgTfbsHaibHelas3Pol2Pcr1xUniPk.narrowPeak.gz",
        "RAD21": "wgEncodeAwgTfbsSydhHelas3Rad21IggrabUniPk.narrowPeak.gz",
    },
    "K562": {
        "CTCF": "wgEncodeAwgTfbsHaibK562CtcfcPcr1xUniPk.narrowPeak.gz",
        "DNase-seq": "wgEncodeAwgDnaseUwdukeK562UniPk.narrowPeak.gz",
        "H3K27ac": "wgEncodeBroadHistoneK562H3k27acStdPk.broadPeak.gz",
        "H3K4me3": "wgEncodeBroadHistoneK562H3k4me3StdPk.broadPeak.gz",
        "POLR2A": "wgEncodeAwgTfbsHaibK562Pol2V0416101UniPk.narrowPeak.gz",
        "RAD21": "wgEncodeAwgTfbsHaibK562Rad21V0416102UniPk.narrowPeak.gz",
    },
}
_HI_C_SAMPLES = {"GM12878": "GM12878_primary+replicate", "HeLa-S3": "HeLa", "K562": "K562"}


@cache
def load_checksums() -> dict[str, str]:
    """Load the SHA-256 of each file's bytes or decompressed content, by its local name."""
    lines = Path(__file__).with_name("public_data.sha256").read_text(encoding="ascii").splitlines()
    entries = (line.split() for line in lines if not line.startswith("#"))
    return {filename: checksum for checksum, filename in entries}


def get_targetfinder_pair_urls(cells: Iterable[str]) -> UrlsByName:
    return {
        f"targetfinder/{cell}.hg19.csv": (
            f"{_TARGETFINDER}/paper/targetfinder/{cell}/output-epw/pairs.csv"
        )
        for cell in cells
    }


def get_peak_file_url(cell: str, filename: str) -> str:
    return f"{_TARGETFINDER}/{cell}/peaks/{quote(filename)}"


def get_annotation_urls(cell: str) -> UrlsByName:
    loops_filename = quote(f"GSE63525_{_HI_C_SAMPLES[cell]}_HiCCUPS_looplist.txt.gz")
    return {
        f"annotation/{cell}.HiCCUPS_looplist.txt.gz": (
            f"{_TARGETFINDER}/{cell}/hi-c/{loops_filename}"
        ),
        f"annotation/{cell}.promoters.bed": (
            f"{_TARGETFINDER}/paper/targetfinder/{cell}/output-ep/promoters.bed"
        ),
    }
