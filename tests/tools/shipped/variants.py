"""The gene model of `prioritize`, fitted on the eQTL Catalogue's fine-mapped variants."""

import json
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from epitool.formats.tables.source import to_table_path
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.ingest.public_data import CORE_TRACKS
from epitool.linking import gene_model
from epitool.linking.gene_profiles import START_SITES_PATH, build_gene_profiles, encode_contigs
from epitool.linking.sample_evidence import open_evidence_source
from epitool.linking.variant_inputs import VariantFile
from epitool.sample.builtin import read_builtin_genes
from epitool.sample.inputs import open_sample_files
from epitool.sample.sample import Reference
from epitool.sample.sample_set_inputs import SampleSetInputs
from tests.tools.shipped.conditional_logit import fit_calibration, fit_coefficients

EQTL_PATH = "variants/eQTLCatalogue.PIP0.5.GRCh38.tsv.gz"
CHAIN_PATH = "chain/hg38ToHg19.over.chain.gz"
GM12878_PEAKS = f"tracks/GM12878/{CORE_TRACKS['GM12878']['DNase-seq']}"
START_SITE_PATH = "annotation/gencode.v19.TSS.gff.gz"
# A larger offset means that the two annotations disagree about the gene's location.
_MAX_START_SITE_OFFSET = 3_000_000


def write_start_sites(data):
    """Write GENCODE's start sites as offsets from the 5' end of each built-in hg19 gene.

    Offsets are in the direction of transcription, so they apply to hg38 without a liftover.
    """
    genes = read_builtin_genes("hg19")
    bodies = pd.DataFrame(
        {
            "gene_id": genes.gene_id,
            "chrom": genes.body.chrom,
            "sign": genes.strand,
            "end": genes.site,
        }
    ).drop_duplicates(["gene_id", "chrom", "sign"], keep="last")
    table = pd.read_csv(data / START_SITE_PATH, sep="\t", header=None, usecols=[0, 3, 6, 8])
    sites = pd.DataFrame(
        {
            "gene_id": table[8].str.extract(r"(ENSG\d+)")[0],
            "chrom": table[0],
            "sign": np.where(table[6] == "-", -1, 1),
            "site": table[3] - 1,
        }
    ).merge(bodies)
    sites["offset"] = (sites["site"] - sites["end"]) * sites["sign"]
    sites = sites[sites["offset"].abs() < _MAX_START_SITE_OFFSET]
    sites = sites[["gene_id", "offset"]].drop_duplicates().sort_values(["gene_id", "offset"])
    counts = sites.groupby("gene_id").size()
    np.savez_compressed(
        START_SITES_PATH,
        id_difference=np.diff(counts.index.str[4:].astype(int), prepend=0).astype(np.int32),
        site_count=counts.to_numpy(np.int16),
        offset_difference=np.diff(sites["offset"], prepend=0).astype(np.int32),
    )


@dataclass(frozen=True)
class LabeledPairs:
    """The candidate genes of distinct eQTL variants, with counts as for `fit_calibration`."""

    names: np.ndarray  # of the variants
    pairs: gene_model.VariantGenePairs
    features: dict
    success_counts: np.ndarray
    trial_counts: np.ndarray


def read_eqtls(data):
    """Return a row per variant, gene and tissue. `start` is a 1-based position in GRCh38."""
    table = pd.read_csv(data / EQTL_PATH, sep="\t").rename(
        columns={"varID_hg38": "variant", "gene_ensembl": "gene_id"}
    )
    return table.drop_duplicates(["variant", "gene_id", "tissue"])


def to_variant_table(eqtls):
    """Return the distinct variants, as an input of `prioritize` that names no gene."""
    return eqtls.drop_duplicates("variant")[["variant", "chr", "start"]].rename(
        columns={"start": "pos"}
    )


def build_labeled_pairs(eqtls, reference, names, intervals):
    """Pair the variants `names`, at `intervals` in the reference's assembly, with their genes."""
    genes = reference.genes
    coordinates = GlobalCoordinates()
    profiles = build_gene_profiles(reference, coordinates)
    contigs = encode_contigs(coordinates, intervals)
    pairs = gene_model.find_gene_pairs(profiles, contigs, intervals.midpoint)
    keys = pd.MultiIndex.from_arrays(
        [names[pairs.variant_indices], genes.gene_id[pairs.gene_indices]]
    )
    return LabeledPairs(
        names=names,
        pairs=pairs,
        features=dict(gene_model.iter_gene_features(profiles, pairs)),
        success_counts=eqtls.groupby(["variant", "gene_id"])
        .size()
        .reindex(keys, fill_value=0)
        .to_numpy(),
        trial_counts=eqtls.groupby("variant")["tissue"].nunique()[names].to_numpy(),
    )


def build_catalogue_pairs(eqtls):
    """Return the labeled pairs of `eqtls` in GRCh38."""
    table = to_variant_table(eqtls)
    intervals = Intervals.from_columns(table["chr"], table["pos"] - 1, table["pos"])
    reference = Reference("hg38", read_builtin_genes("hg38"))
    return build_labeled_pairs(eqtls, reference, table["variant"].to_numpy(), intervals)


def fit_gene_coefficients(labeled, is_training):
    """Fit the coefficients and the calibration on the variants where `is_training`."""
    rows = is_training[labeled.pairs.variant_indices]
    variant_indices = labeled.pairs.variant_indices[rows]
    features = {name: values[rows] for name, values in labeled.features.items()}
    success_counts = labeled.success_counts[rows]
    coefficients = fit_coefficients(features, variant_indices, success_counts > 0)
    logits = gene_model.compute_logits(iter(features.items()), coefficients)
    calibration = fit_calibration(logits, variant_indices, success_counts, labeled.trial_counts)
    return coefficients, calibration


def build_sample_pairs(data, eqtls, peak_path):
    """Return the labeled pairs of `eqtls` in hg19, and the sample features from `peak_path`."""
    with open_sample_files(peaks=data / peak_path, assembly="hg19") as files:
        source = open_evidence_source(SampleSetInputs(), files)
    path = to_table_path(to_variant_table(eqtls), "variants")
    variants = VariantFile.read(path, data / CHAIN_PATH, "hg19").load_fine_mapping(
        source.reference, None
    )
    labeled = build_labeled_pairs(eqtls, source.reference, variants.names, variants.intervals)
    evidence = source.collect_evidence(variants)
    genes = labeled.pairs.gene_indices
    rows = evidence.find_pairs(variants.variant_ids[labeled.pairs.variant_indices], genes)
    return labeled, dict(evidence.iter_features(rows, genes))


def fit_sample_coefficients(labeled, features, gene_coefficients, is_training):
    """Fit `features` on top of the gene coefficients, on the variants where `is_training`."""
    variant_indices = labeled.pairs.variant_indices
    logits = gene_model.compute_logits(iter(labeled.features.items()), gene_coefficients)
    labels = (labeled.success_counts > 0) & is_training[variant_indices]
    return fit_coefficients(features, variant_indices, labels, logits)


def build_model(data, output):
    write_start_sites(data)
    eqtls = read_eqtls(data)
    labeled = build_catalogue_pairs(eqtls)
    coefficients, calibration = fit_gene_coefficients(labeled, np.ones(len(labeled.names), bool))
    labeled, features = build_sample_pairs(data, eqtls[eqtls["tissue"] == "LCL"], GM12878_PEAKS)
    is_training = np.ones(len(labeled.names), bool)
    sample_coefficients = fit_sample_coefficients(labeled, features, coefficients, is_training)
    model = gene_model.GeneModel(coefficients, sample_coefficients, calibration)
    sections = {
        section: {name: round(value, 4) for name, value in values.items()}
        for section, values in asdict(model).items()
    }
    output.write_text(json.dumps(sections, indent=2) + "\n")
