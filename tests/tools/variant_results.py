"""Print the figures of docs/results.md for `prioritize` and `enrich`.

    python -m tests.tools.variant_results DATA_DIRECTORY [eqtl] [gwas] [proxy] [enrichment]

The directory is the output of `epitool fetch models` and `epitool fetch eqtl`, with the GWAS
variants and the blood cell types' peaks that docs/results.md lists.
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import epitool
from epitool.genome.assemblies import get_assembly
from epitool.linking import gene_model
from tests.tools.shipped import variants as shipped

FOLD_COUNT = 5
BLOOD_SAMPLES = "blood/samples.csv"
BLOOD_TRAITS = "variants/blood_traits.finemapped.hg19.tsv.gz"
PEAKS_BY_TISSUE = {"LCL": shipped.GM12878_PEAKS, "monocyte": "blood/Mono.narrowPeak.gz"}
SHUFFLE_COUNT = 20


def get_folds(variant_names):
    """Return the chromosome number modulo 5 of names such as chr1_100_A_G. X is number 23."""
    numbers = pd.Series(variant_names).str.extract(r"chr(\w+?)_")[0].replace({"X": "23", "Y": "24"})
    return numbers.astype(int).to_numpy() % FOLD_COUNT


def fit_fold_models(data, eqtls, labeled):
    """Fit, for each fold, every value of the gene model on the other folds."""
    lcl, features = shipped.build_sample_pairs(
        data, eqtls[eqtls["tissue"] == "LCL"], PEAKS_BY_TISSUE["LCL"]
    )
    models = []
    for fold in range(FOLD_COUNT):
        coefficients, calibration = shipped.fit_gene_coefficients(
            labeled, get_folds(labeled.names) != fold
        )
        is_training = get_folds(lcl.names) != fold
        sample = shipped.fit_sample_coefficients(lcl, features, coefficients, is_training)
        models.append(gene_model.GeneModel(coefficients, sample, calibration))
    return models


def predict_held_out(models, eqtls, **options):
    """Return each variant's top row of `prioritize`, under the model that held out its fold."""
    variants = shipped.to_variant_table(eqtls)
    folds = get_folds(variants["variant"])
    tables = []
    for fold, model in enumerate(models):
        with mock.patch.object(gene_model, "load_gene_model", return_value=model):
            tables.append(
                epitool.prioritize_genes(variants[folds == fold], top=1, **options).to_pandas()
            )
    return pd.concat(tables).set_index("credible_set")


def find_nearest_genes(labeled, assembly):
    """Return, by variant, the gene of the nearest start site and that of the nearest body."""
    pairs = labeled.pairs
    table = pd.DataFrame(
        {
            "variant": labeled.names[pairs.variant_indices],
            "gene_id": shipped.read_builtin_genes(assembly).gene_id[pairs.gene_indices],
            "start": np.abs(pairs.tss_offsets),
            "body": pairs.body_distances,
        }
    )
    by_start = table.sort_values("start", kind="stable").groupby("variant").first()
    by_body = table.sort_values(["body", "start"]).groupby("variant").first()
    return pd.DataFrame(
        {"start": by_start["gene_id"], "body": by_body["gene_id"], "distance": by_start["start"]}
    )


def is_egene(eqtls, variant_names, gene_ids):
    egene_pairs = pd.MultiIndex.from_frame(eqtls[["variant", "gene_id"]])
    return pd.MultiIndex.from_arrays([variant_names, gene_ids]).isin(egene_pairs)


def format_gain(first, second, variant_names):
    """Format a difference of accuracies in points, with a 95% interval from 1 Mb blocks."""
    name_fields = pd.Series(variant_names).str.split("_", expand=True)
    blocks = pd.factorize(name_fields[0] + ":" + (name_fields[1].astype(int) // 10**6).astype(str))[
        0
    ]
    differences = np.bincount(blocks, 100.0 * first - 100.0 * second)
    sizes = np.bincount(blocks)
    draws = np.random.default_rng(0).integers(len(sizes), size=(2000, len(sizes)))
    low, high = np.quantile(differences[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return f"{differences.sum() / sizes.sum():+.1f} ({low:+.1f} to {high:+.1f})"


def print_accuracy(title, eqtls, top, nearest, is_per_row=False):
    """Print a table row. Any eGene of a variant is correct; with `is_per_row`, only the row's."""
    names = eqtls["variant"] if is_per_row else eqtls["variant"].drop_duplicates()
    is_ranked = names.isin(top.index).to_numpy()
    names = names[is_ranked].to_numpy()
    choices = (top["gene_id"][names], nearest["start"][names], nearest["body"][names])
    if is_per_row:
        model, start, body = (
            ids.to_numpy() == eqtls["gene_id"].to_numpy()[is_ranked] for ids in choices
        )
    else:
        model, start, body = (is_egene(eqtls, names, ids) for ids in choices)
    probabilities = top["probability"][names].to_numpy()
    quintiles = np.array_split(np.argsort(probabilities, kind="stable"), 5)
    rates = [(probabilities[rows].mean(), model[rows].mean()) for rows in quintiles]
    cells = [
        title,
        f"{len(names):,}",
        *(f"{values.mean():.3f}" for values in (model, start, body)),
        *(format_gain(model, baseline, names) for baseline in (start, body)),
        f"{max(abs(predicted - observed) for predicted, observed in rates):.3f}",
        " ".join(f"{predicted:.2f}/{observed:.2f}" for predicted, observed in rates),
    ]
    print("|", " | ".join(cells), "|", flush=True)


def print_peak_gain(title, eqtls, top, base):
    names = top.index.to_numpy()
    first, second = (is_egene(eqtls, names, table["gene_id"][names]) for table in (top, base))
    is_inside = top["link_score"].notna().to_numpy()
    inside_gain = format_gain(first[is_inside], second[is_inside], names[is_inside])
    gain = format_gain(first, second, names)
    print(
        f"| {title} | {len(names):,} | {gain} | {is_inside.sum():,} | {inside_gain} |", flush=True
    )


def print_eqtl_results(data):
    eqtls = shipped.read_eqtls(data)
    labeled = shipped.build_catalogue_pairs(eqtls)
    models = fit_fold_models(data, eqtls, labeled)
    nearest = find_nearest_genes(labeled, "hg38")
    top = predict_held_out(models, eqtls, assembly="hg38")
    is_distal = eqtls["variant"].map(nearest["distance"]) >= 1000
    is_early_fold = get_folds(eqtls["variant"]) < 2
    subsets = {
        "All variants": eqtls,
        "Folds 0 and 1": eqtls[is_early_fold],
        "Distal": eqtls[is_distal],
        "Distal, folds 0 and 1": eqtls[is_distal & is_early_fold],
        "LCL and monocyte": eqtls[eqtls["tissue"].isin(PEAKS_BY_TISSUE)],
        "Brain": eqtls[eqtls["tissue"].str.contains("brain", case=False)],
    }
    for title, subset in subsets.items():
        print_accuracy(title, subset, top, nearest)
    print_accuracy("Each variant, gene and tissue", eqtls, top, nearest, is_per_row=True)

    without_links = [
        replace(model, sample_coefficients=model.sample_coefficients | {"link_score": 0})
        for model in models
    ]
    for tissue, path in PEAKS_BY_TISSUE.items():
        subset = eqtls[eqtls["tissue"] == tissue]
        options = {"assembly": "hg19", "chain": data / shipped.CHAIN_PATH}
        top = predict_held_out(models, subset, peaks=data / path, **options)
        print_accuracy(f"{tissue}, with peaks", subset, top, nearest)
        print_peak_gain(
            f"{tissue}: peaks", subset, top, predict_held_out(models, subset, **options)
        )
        base = predict_held_out(without_links, subset, peaks=data / path, **options)
        print_peak_gain(f"{tissue}: links alone", subset, top, base)


def print_proxy_results(data):
    """Label a non-coding variant with the gene of a nearby coding variant of its trait."""
    variants = pd.read_csv(data / BLOOD_TRAITS, sep="\t")
    is_coding = variants["Consequence"].str.contains("missense|stop_|frameshift|inframe")
    coding = variants[is_coding & (variants["PP"] > 0.5)]
    table = variants[~is_coding & (variants["PP"] > 0.1)].merge(
        coding, on=["trait", "chr"], suffixes=("", "_coding")
    )
    table = table[(table["pos"] - table["pos_coding"]).abs() < 500_000]
    genes = shipped.read_builtin_genes("hg19")
    labels = table[["var", "SYMBOL_coding"]].rename(columns={"var": "variant"})
    labels = labels.assign(
        gene_id=labels["SYMBOL_coding"].map(dict(zip(genes.symbol, genes.gene_id))), tissue=""
    )
    labels = labels.dropna()
    table = table[table["var"].isin(labels["variant"])].drop_duplicates("var")
    names = table["var"].to_numpy()
    intervals = shipped.Intervals.from_columns(table["chr"], table["pos"] - 1, table["pos"])
    labeled = shipped.build_labeled_pairs(
        labels, shipped.Reference("hg19", genes), names, intervals
    )
    nearest = find_nearest_genes(labeled, "hg19").loc[names]
    query = pd.DataFrame(
        {"variant": names, "chr": table["chr"].to_numpy(), "pos": table["pos"].to_numpy()}
    )
    top = epitool.prioritize_genes(query, assembly="hg19", top=1).to_pandas()
    choices = {"model": top["gene_id"], "start site": nearest["start"], "body": nearest["body"]}
    rates = {name: f"{is_egene(labels, names, ids).mean():.3f}" for name, ids in choices.items()}
    print(f"{len(names)} proxy labels: {rates}; predicted {top['probability'].mean():.3f}")


def print_gwas_results(data):
    path = data / "variants/MCHC.GRCh38.tsv.gz"
    lifted = {"chain": data / shipped.CHAIN_PATH}
    for options in ({}, lifted, lifted | {"samples": data / BLOOD_SAMPLES}):
        table = epitool.prioritize_genes(path, top=1, **options).to_pandas()
        print(f"MCHC with {list(options)}: {len(table)} sets")
        regions = table["credible_set"].str.rpartition("-")[0]
        for gene in ("TMPRSS6", "TFR2", "ANK1", "TFRC"):
            print(
                " ",
                gene,
                table["gene"][regions.isin(regions[table["gene"] == gene])]
                .value_counts()
                .to_dict(),
            )


def shuffle_loci(variants, generator):
    """Move each trait's regions, as units, to uniformly random positions on the autosomes."""
    lengths = pd.Series(get_assembly("hg19").contig_lengths)
    lengths = lengths[lengths.index.str.fullmatch(r"(chr)?\d+")]
    groups = variants.groupby(["trait", "region"])
    indices = groups.ngroup().to_numpy()
    offsets = variants["pos"] - groups["pos"].transform("min")
    spans = offsets.groupby(indices).max().to_numpy()
    contigs = generator.choice(lengths.index, groups.ngroups, p=lengths / lengths.sum())
    starts = generator.integers(1, lengths[contigs].to_numpy() - spans)
    columns = {"chr": contigs[indices], "pos": starts[indices] + offsets}
    return variants[["trait", "PP"]].assign(**columns)


def print_enrichment_results(data):
    table = epitool.compute_enrichment(data / BLOOD_TRAITS, data / BLOOD_SAMPLES).to_pandas()
    print(table.groupby("trait").head(2).to_string(index=False), flush=True)
    variants = pd.read_csv(data / BLOOD_TRAITS, sep="\t")
    generator = np.random.default_rng(0)
    shuffled = pd.concat(
        shuffle_loci(variants, generator).assign(trait=variants["trait"] + f".{index}")
        for index in range(SHUFFLE_COUNT)
    )
    table = epitool.compute_enrichment(shuffled, data / BLOOD_SAMPLES).to_pandas()
    is_low = table["p_value"] < 0.05
    print(f"Moved loci: {len(table):,} p-values; {is_low.mean():.1%} below 0.05", end="; ")
    print(f"{(table['p_value'] < 0.01).mean():.1%} below 0.01")
    print(is_low.groupby(table["sample"]).mean().round(3).to_dict())


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sections = {
        "eqtl": print_eqtl_results,
        "gwas": print_gwas_results,
        "proxy": print_proxy_results,
        "enrichment": print_enrichment_results,
    }
    for section in sys.argv[2:] or sections:
        sections[section](Path(sys.argv[1]))
