"""Matching of an expression table to a reference's genes."""

import numpy as np

from epitool.errors import require
from epitool.formats.expression import ExpressionTable
from epitool.genome import FloatArray, IndexArray, StringArray
from epitool.genome.genes import strip_id_version
from epitool.runtime.progress import log_info
from epitool.sample.builtin import read_builtin_gene_ids
from epitool.sample.sample import Reference

# The unit is normalized by the total, which fewer genes do not estimate.
_MIN_GENE_COUNT = 200
# In a transcriptome, the highest value is hundreds of times the mean. After a logarithm it is not.
_MAX_LOGARITHM = 30
_MIN_DYNAMIC_RANGE = 20
_MIN_GENES_FOR_RANGE = 2000


def _match_column(names: StringArray, values: FloatArray, keys: list[StringArray]) -> FloatArray:
    """Sum `values` by name. Return the sum of each gene's first key that is a name, or NaN."""
    # Some pipelines join both names, as in "TP53|7157" or "ENSG00000141510.16|TP53".
    codes: dict[str, int] = {}
    row_codes: IndexArray = np.array(
        [codes.setdefault(strip_id_version(name.partition("|")[0]), len(codes)) for name in names]
    )
    sums = np.append(np.bincount(row_codes, values), np.nan)
    codes.pop("", None)
    matched = np.full(len(keys[0]), np.nan)
    for gene_keys in keys:
        key_sums = sums[[codes.get(key, -1) for key in gene_keys]]
        matched = np.where(np.isnan(matched), key_sums, matched)
    return matched


def match_expression(table: ExpressionTable, reference: Reference) -> FloatArray:
    """Return each gene's value, or NaN. A gene matches by id or symbol, in any text column."""
    genes = reference.genes
    assert genes is not None
    # The built-in lists supply the id of a gene that has only a symbol, and the reverse.
    id_by_symbol = read_builtin_gene_ids(reference.species)
    symbol_by_id = {gene_id: symbol for symbol, gene_id in id_by_symbol.items()}
    gene_ids = np.array(
        [
            gene_id or id_by_symbol.get(symbol) or strip_id_version(symbol)
            for gene_id, symbol in zip(genes.gene_id, genes.symbol)
        ],
        object,
    )
    aliases = np.array([symbol_by_id.get(gene_id, "") for gene_id in gene_ids], object)
    has_value = ~np.isnan(table.values)
    require(has_value.any(), "The column of `expression` has no values.", code="no_usable_rows")
    matches = [
        _match_column(names, table.values[has_value], [gene_ids, genes.symbol, aliases])
        for names in table.names[has_value].T
    ]
    values = np.full(len(genes), np.nan)
    for matched in sorted(matches, key=lambda matched: np.isnan(matched).sum()):
        values = np.where(np.isnan(values), matched, values)

    coding_values = values[genes.is_coding & ~np.isnan(values)]
    coding_count = int(genes.is_coding.sum())
    require(
        len(coding_values) >= min(_MIN_GENE_COUNT, coding_count / 2) and coding_values.any(),
        f"`expression` has values for {len(coding_values):,} of {coding_count:,} coding genes, "
        f"which sum to {coding_values.sum():g}. Its first gene is {table.names[0, 0]!r}, and that "
        f"of the gene list is {genes.symbol[0]!r}. Provide the whole transcriptome of this "
        "species, by symbol or Ensembl gene id.",
        code="unmatched_expression",
    )
    require(
        len(coding_values) < _MIN_GENES_FOR_RANGE
        or coding_values.max() > min(_MAX_LOGARITHM, _MIN_DYNAMIC_RANGE * coding_values.mean()),
        f"`expression` appears to be log-transformed: its maximum is {coding_values.max():.3g} and "
        f"its mean {coding_values.mean():.3g}. Provide TPM, RPKM, CPM or counts.",
        code="log_transformed_expression",
    )
    log_info(
        f"`expression` has {len(coding_values):,} of {coding_count:,} coding genes. "
        "The expression of any other gene is predicted.",
        code="expression_matched",
    )
    return values
