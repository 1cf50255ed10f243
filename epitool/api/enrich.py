"""The `enrich` command: the samples whose elements hold a trait's variants."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.linking.trait_enrichment import build_enrichment_table
from epitool.linking.variant_inputs import VariantFile
from epitool.sample.inputs import open_sample_files, read_sample
from epitool.sample.sample_set_inputs import SampleSetInputs, read_sample_set


@wrap_table_stream
def compute_enrichment(
    variants: TableInput,
    samples: TableInput | None = None,
    *,
    peaks: TableInput | None = None,
    fragments: TableInput | None = None,
    clusters: TableInput | None = None,
    counts: TableInput | None = None,
    genes: TableInput | None = None,
    assembly: str | None = None,
    chain: FilePath | None = None,
    seed: int = 0,
) -> Iterator[pa.Table]:
    """Test whether each trait's variants lie in the elements that are specific to each sample.

    The background is matched for distance to a start site, mean accessibility and length, and is
    resampled by locus. A result is relative to the other samples.

    Parameters
    ----------
    variants : path or table
        A VCF, a BED file or a table of positions. Columns for the posterior (such as "pip") and
        "trait" are used.
    samples : path or table, optional
        A sample sheet, with the columns sample, name and filename.
    peaks : path or table, optional
        Consensus peaks, which define the elements. Required with `fragments`.
    fragments : path or table, optional
        Single-cell fragments, to count in `peaks` for each of the `clusters`.
    clusters : path, table or str, optional
        A table of barcodes and clusters, or the name of a column of obs in an .h5ad file.
    counts : path or table, optional
        A matrix of counts, with a row per peak and a column per sample or cell.
    genes : path or table, optional
        A gene list or annotation. The default is the built-in list of hg19, hg38, mm10 or mm39.
    assembly : str, optional
        The assembly of the samples, such as "hg38". By default it is inferred.
    chain : path, optional
        A liftOver chain from the assembly of `variants` to that of the samples.
    seed : int
        The seed of the resampling.

    Returns
    -------
    TableStream
        An Arrow table with a row per trait and sample, and the columns trait, sample, enrichment,
        z, p_value, fdr and variant_count.
    """
    require(seed >= 0, f"`seed={seed}` must not be negative.", code="invalid_value")
    path = to_table_path(variants, "variants")
    inputs = SampleSetInputs(samples, fragments, clusters, counts)
    with open_sample_files(peaks=peaks, genes=genes, assembly=assembly) as files:
        sample_set = read_sample_set(inputs, files, partial(read_sample, merges_roles=True))
    reference = sample_set.reference
    variant_file = VariantFile.read(path, chain, reference.assembly)
    fine_mapping = variant_file.load_fine_mapping(reference, sample_set.elements.intervals)
    yield build_enrichment_table(fine_mapping, sample_set, seed)
