"""The supported schemas of peaks, genes, motif sites, loops and pairs.

The first matching schema of a family is used, so specific schemas precede general ones.
Coordinates are 0-based and half-open unless a schema sets `one_based` or `infers_origin`.
Each family has one general schema that finds columns by their values, so a tool needs a schema of
its own only if its columns have a meaning that neither their names nor their values show.
"""

from dataclasses import replace

from epitool.formats.tables.finders import find_anchor_fields, find_gene_fields, find_peak_fields
from epitool.formats.tables.schema import SchemaFamily, TableSchema
from epitool.genome.pairs import ANCHOR_NAMES

from_header = TableSchema.from_header
from_row_pattern = TableSchema.from_row_pattern

_INTERVAL_COLUMNS = {
    "chrom": "chrom|chr|chromosome|seqnames|seqname|contig",
    "start": "start|chromstart",
    "end": "end|chromend|stop",
}
_BED_COLUMNS = {"name": "name|gene|gene_name", "score": "score", "strand": "strand"}
_BED6 = "chrom start end name score STRAND"
_HOMER = "name chrom:CONTIG start end SIGN"
_GFF = "chrom TEXT feature_type start end score strand TEXT attributes ..."

BED = replace(
    from_header("BED", _INTERVAL_COLUMNS, _BED_COLUMNS, infers_origin=True),
    positions={"chrom": 0, "start": 1, "end": 2, "name": 3, "score": 4, "strand": 5},
    numeric_columns=(1, 2),
)

# A summit is an `offset` from the start, a `summit` in the file's coordinates, or a region.
_PEAK_COLUMNS = {
    "name": "name|peak_name|peak_id|id",
    "signal": "signalvalue|fold_enrichment|activity_base|signal|value"
    "|basemean|logcpm|aveexpr|conc|cistopic_nr_frag",
    "score": "score",
    "offset": "peak|relative_summit_position",
    "summit": "abs_summit|summit",
}
_OTHER_BED = TableSchema(
    "BED with columns of its own",
    tuple(_INTERVAL_COLUMNS),
    positions={"chrom": 0, "start": 1, "end": 2, "name": 3},
    numeric_columns=BED.numeric_columns,
    reads_all_columns=True,
)
PEAKS = SchemaFamily(
    "a file of peaks",
    [
        from_header(
            "HOMER's peaks",
            _INTERVAL_COLUMNS | {"name": "peakid*|name_cmd*"},
            {"signal": "normalized_tag_count|peak_score|stat"},
            marker_columns=("strand", "normalized_tag_count|peak_score|stat"),
            one_based=True,
        ),
        from_header(
            "Signac's peaks",
            _INTERVAL_COLUMNS,
            {"name": "name", "signal": "fold_change", "offset": "relative_summit_position"},
            marker_columns=("fold_change", "neg_log10qvalue_summit"),
            infers_origin=True,
        ),
        from_row_pattern(
            "gappedPeak", f"{_BED6} THICK THICK COLOR INTEGER LIST LIST signal NUMBER NUMBER ..."
        ),
        from_row_pattern("BED12", f"{_BED6} THICK THICK COLOR INTEGER LIST LIST ..."),
        from_row_pattern("ENCODE's cCREs", f"{_BED6} THICK THICK COLOR ccre_class ..."),
        from_row_pattern("ENCODE's cCREs", "chrom start end TEXT accession TEXT"),
        from_row_pattern("BED", f"{_BED6} INSIDE INSIDE COLOR ..."),
        from_row_pattern("BED", f"{_BED6} INSIDE INSIDE"),
        from_row_pattern("narrowPeak", f"{_BED6} signal NUMBER NUMBER offset ..."),
        from_row_pattern("broadPeak", f"{_BED6} signal NUMBER NUMBER ..."),
        from_row_pattern("BED", f"{_BED6} THICK THICK COLOR ..."),
        from_row_pattern("SEACR's peaks", "chrom start end signal NUMBER summit_region"),
        from_row_pattern("BED", _BED6),
        from_row_pattern("BED", f"{_BED6} WORD ..."),
        from_row_pattern("BED", "chrom start end name score"),
        from_row_pattern("BED", "chrom start end name"),
        from_row_pattern("BED", "chrom start end"),
        from_row_pattern("GFF", _GFF, one_based=True),
        from_row_pattern("HOMER's peaks", f"{_HOMER} signal ...", one_based=True),
        from_header(
            "a table of intervals",
            _INTERVAL_COLUMNS,
            _PEAK_COLUMNS,
            find_fields=find_peak_fields,
            infers_origin=True,
            reads_all_columns=True,
        ),
        _OTHER_BED,
    ],
    "chrom, start and end",
)

_GENE_COLUMNS = {
    "name": "symbol|gene_symbol|gene_name|hgnc_symbol|mgi_symbol|external_gene_name"
    "|gene|name2|name",
    "gene_id": "gene_id|ensembl_id|ensembl_gene_id|gene_stable_id|ensgene",
    "gene_type": "gene_type|gene_biotype|biotype",
    "strand": "strand|gene_strand|orientation",
    "first_list": "exonstarts|blocksizes",
    "second_list": "exonends|blockstarts|chromstarts",
    # Columns of a GTF or GFF3 file that was saved as a data frame.
    "feature": "feature|type",
    "transcript_id": "transcript_id|tx_id|tx_name|transcript_stable_id|ensembl_transcript_id",
    "ID": "id",
    "Parent": "parent",
}
_GENE_BOUNDS = {
    "chrom": f"{_INTERVAL_COLUMNS['chrom']}|seqid|chromosome/scaffold_name|chromosome_name",
    # A transcript's bounds give its start site, so they precede those of its gene.
    "start": "txstart|transcript_start_(bp)|transcript_start|start|chromstart|gene_start_(bp)"
    "|start_position|gene_start",
    "end": "txend|transcript_end_(bp)|transcript_end|end|chromend|stop|gene_end_(bp)"
    "|end_position|gene_end",
}
GENES = SchemaFamily(
    "gene annotation",
    [
        from_row_pattern("GTF or GFF", _GFF, one_based=True),
        from_row_pattern(
            "GTF or GFF as BED",
            "chrom start end TEXT TEXT strand TEXT feature_type COLOR attributes",
        ),
        from_header(
            "a table of genes",
            _GENE_BOUNDS,
            _GENE_COLUMNS | {"site": "transcription_start_site*"},
            find_fields=find_gene_fields,
            infers_origin=True,
        ),
        BED,
    ],
    "chrom, start, end, name and strand",
)

SITES = SchemaFamily(
    "a list of motif sites",
    [
        from_header(
            "FIMO's table",
            {"chrom": "sequence_name", "start": "start", "end": "stop", "strand": "strand"},
            {"name": "motif_id|pattern_name", "other_name": "motif_alt_id", "score": "score"},
            marker_columns=("sequence_name",),
            one_based=True,
        ),
        from_row_pattern("GFF", _GFF, one_based=True),
        from_row_pattern(
            "HOMER's sites", "name chrom:CONTIG start end strand:SIGN score ...", one_based=True
        ),
        from_row_pattern("JASPAR's track", "chrom start end name score strand factor"),
        BED,
    ],
    "chrom, start, end, score and strand",
)

COORDINATE_FIELDS = tuple(
    f"{anchor}_{column}" for anchor in ANCHOR_NAMES for column in ("chrom", "start", "end")
)
_COORDINATES = " ".join(COORDINATE_FIELDS)
_PAIR_COLUMNS = {
    "label": "label|regulated",
    "cell": "cell|cell_type|cell_line",
    "enhancer_name": "enhancer_name",
    "promoter_name": "promoter_name|measuredgenesymbol|gene",
    "gene_id": "gene_id|measuredgeneensemblid",
    "negative_rate": "negative_rate",
    "valid": "validconnection",
    "fdr": "q-value_bias|q-value|qval|fdr|padj|p.adjust",
}


def _build_pair_schema(
    description: str, header: str, columns: dict[str, str] | None = None, **options: object
) -> TableSchema:
    """Build a schema whose `header` names chrom, start and end of the enhancer and promoter."""
    return from_header(
        description,
        dict(zip(COORDINATE_FIELDS, header.split())),
        _PAIR_COLUMNS | (columns or {}),
        **options,
    )


CRISPR = _build_pair_schema(
    "a CRISPR benchmark", "chrom chromstart chromend chrtss starttss endtss"
)
FITHIC = from_header(
    "Fit-Hi-C's table",
    {
        "enhancer_chrom": "chr1",
        "enhancer_midpoint": "fragmentmid1",
        "promoter_chrom": "chr2",
        "promoter_midpoint": "fragmentmid2",
    },
    _PAIR_COLUMNS,
)
BEDPE = TableSchema(
    "BEDPE",
    COORDINATE_FIELDS,
    positions={name: index for index, name in enumerate(COORDINATE_FIELDS)},
    numeric_columns=(1, 2, 4, 5),
    reads_all_columns=True,
)
PAIRS = SchemaFamily(
    "a table of pairs or loops",
    [
        _build_pair_schema("a table of pairs", _COORDINATES),
        CRISPR,
        _build_pair_schema(
            "loops from Juicer or SIP",
            "chr1|chromosome1 x1 x2 chr2|chromosome2 y1 y2",
            is_prefiltered=True,
        ),
        _build_pair_schema(
            "Mustache's loops",
            "bin1_chr|bin1_chromosome bin1_start bin1_end "
            "bin2_chr|bin2_chromosome bin2_start bin2_end",
            max_fdr=0.2,
        ),
        _build_pair_schema(
            "CHiCAGO's table",
            "otherend_chr otherend_start otherend_end bait_chr bait_start bait_end",
            {"promoter_name": "bait_name", "loop_score": "score"},
            one_based=True,
        ),
        _build_pair_schema(
            "CHiCAGO's peak matrix",
            "oechr oestart oeend baitchr baitstart baitend",
            {"promoter_name": "baitname", "before_scores": "dist"},
            reads_all_columns=True,
            one_based=True,
        ),
        _build_pair_schema(
            "UCSC's interact", "sourcechrom sourcestart sourceend targetchrom targetstart targetend"
        ),
        _build_pair_schema(
            "cooltools' dots",
            "chrom1 start1 end1 chrom2 start2 end2",
            marker_columns=("la_exp.donut.qval",),
            is_prefiltered=True,
        ),
        _build_pair_schema("BEDPE", "chrom1|chr1 start1 end1|stop1 chrom2|chr2 start2 end2|stop2"),
        FITHIC,
        from_row_pattern(
            "UCSC's interact",
            "TEXT INTEGER INTEGER TEXT NUMBER NUMBER TEXT TEXT "
            "enhancer_chrom enhancer_start enhancer_end TEXT STRAND "
            "promoter_chrom promoter_start promoter_end TEXT STRAND ...",
        ),
        from_row_pattern(
            "ChIA-PET Tool's clusters", f"{_COORDINATES} {'INTEGER ' * 5} NUMBER fdr NUMBER NUMBER"
        ),
        from_row_pattern(
            "CHiCAGO's text for WashU",
            "promoter_region:COMMA_REGION enhancer_region:COMMA_REGION ...",
            one_based=True,
        ),
        TableSchema.from_values(
            "a table of two intervals",
            find_anchor_fields,
            _PAIR_COLUMNS | {"called": "significant"},
            infers_origin=True,
        ),
        BEDPE,
    ],
    ", ".join(COORDINATE_FIELDS),
    reads_all_columns=True,
)
