"""Variants from VCF, BED, or a table of positions in one or several assemblies."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import require
from epitool.formats.files import FilePath, spool_to_file
from epitool.formats.tables.columns import TableSample, find_intervals, find_position
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import Fields, SchemaFamily, TableSchema, is_value
from epitool.formats.tables.source import TableSource
from epitool.formats.tables.table import MISSING_VALUES, TextTable, format_count
from epitool.genome import BoolArray, IndexArray, IntArray, StringArray
from epitool.genome.assemblies import (
    infer_assembly_from_extents,
    infer_assembly_from_filename,
    infer_assembly_from_lengths,
)
from epitool.genome.intervals import Intervals, factorize_keys, hash_integers
from epitool.runtime.progress import log_info, log_warning
from epitool.settings import MAX_COORDINATE, MAX_LINE_LENGTH

_POSITION_NAMES = ("pos", "position", "bp", "base_pair_location", "chr_pos", "chr_position")
_HARMONIZED_FIELD = "hm_pos"  # of the GWAS Catalog and the PGS Catalog
_ASSEMBLY_TAGS = {
    "hg18": ("hg18", "b36"),
    "hg19": ("hg19", "grch37", "b37", "build37", "37"),
    "hg38": ("hg38", "grch38", "b38", "build38", "38"),
    "mm9": ("mm9",),
    "mm10": ("mm10", "grcm38"),
    "mm39": ("mm39", "grcm39"),
}


def _build_aliases(names: tuple[str, ...], tags: tuple[str, ...]) -> str:
    return "|".join(f"{name}_{tag}*|{tag}_{name}" for name in names for tag in tags)


# Fields with their column aliases. The chromosome of FIELD is chrom_FIELD, if the table has that.
_POSITION_FIELDS = (
    {f"as_{name}": name for name in _POSITION_NAMES}
    | {_HARMONIZED_FIELD: _HARMONIZED_FIELD}
    | {assembly: _build_aliases(_POSITION_NAMES, tags) for assembly, tags in _ASSEMBLY_TAGS.items()}
)
_CHROM_FIELDS = {f"chrom_{_HARMONIZED_FIELD}": "hm_chr|hm_chrom"} | {
    f"chrom_{assembly}": _build_aliases(("chr", "chrom", "chromosome"), tags)
    for assembly, tags in _ASSEMBLY_TAGS.items()
}
_CHROM_ALIASES = "|".join(
    ["chrom|chr|chromosome|seqnames|chr_id|chr_name|contig", *_CHROM_FIELDS.values()]
)
_START_ALIASES = "start|chromstart|start_position"
# "genpos" is last, because it is in centimorgans in a table that also has "bp".
_POSITION_ALIASES = "|".join([*_POSITION_FIELDS.values(), "genpos"])
_NAME_ALIASES = (
    "variant|variant_id|variantid|varid|var_id|variant_id_*|varid_*|var_id_*|variant_hg*"
    "|rsid|rs_id|snp|snps|snp_id|snpid|marker|markername|uploaded_variation|id|name|hm_rsid"
    "|v|var|variable"
)
# Matches chr1:12345, 1:100-102, 1-12345-A-G and chr1_12345_A_G_b38, which are all 1-based.
_LOCATION_PATTERN = (
    r"^(?P<chrom>(?i:chr)?(?:\d\d?[LR]?|[XYZW]|MT?|[IVX]+))[:_-](?P<pos>\d{1,10})"
    r"(?:-(?P<end>\d{1,10}))?(?:[:_-][A-Za-z<*-].*)?$"
)
# VEP writes the name of a scaffold, such as GL000194.1:500, in the same column.
_ANY_LOCATION_PATTERN = r"^(?P<chrom>[^\s:]+):(?P<pos>\d{1,10})(?:-(?P<end>\d{1,10}))?(?::.*)?$"
_SYMBOLIC_SPAN_PATTERN = r"^\s*<(DEL|DUP|INV|CN)"
_ALLELES_PATTERN = r"^\s*[ACGTN*-]+([/,][ACGTN*-]+)*\s*$"
_IDENTIFIER_PATTERN = r"^\s*[A-Za-z]{2,}_?\d"  # matches rs123 and COSV123
_VCF_HEADER_PATTERN = re.compile(r'(?im)^"?(##fileformat=VCF|#CHROM\W+POS\W+ID\W+REF\W+ALT)')
_TRAILING_FIELDS = {"third": 2, "fourth": 3, "fifth": 4, "sixth": 5}  # without a header

_LABEL_COLUMNS = {"name": _NAME_ALIASES, "ref": "ref|reference_allele|ref_allele"}


def _find_variant_fields(sample: TableSample) -> Fields | None:
    """Find a variant's "location" cell, interval or position, and its name."""
    is_second_integer = sample.header is None and sample.width > 1 and sample.get_integers(1)
    if is_second_integer and not sample.matches_column(0, rf"rs\d+|{_LOCATION_PATTERN}"):
        return None  # a chromosome and a position come first
    locations = sample.find_columns(_LOCATION_PATTERN)
    if "location" in sample.names and sample.names.index("location") in locations:
        locations = [sample.names.index("location")]
    intervals = [fields for fields in find_intervals(sample) if "start" in fields]
    # PLINK's .bim has centimorgans before the position, and a name that may be an old position.
    is_bim = sample.header is None and sample.width in (4, 6) and not sample.get_integers(1)
    position = find_position(sample)
    fields: Fields
    if is_bim and position and position["pos"] == 3 and sample.matches_column(2, is_value):
        return (
            {"chrom": 0, "pos": 3, "name": 1} if sample.matches_column(1, r".*\d.*") else position
        )
    if locations:
        fields = {"location": locations[0]}
    elif intervals:
        fields = intervals[0] | {"pos": intervals[0]["start"]}
    elif position:
        fields = position
    elif "name" in sample.named_fields:
        return {"location": sample.named_fields["name"]}  # its first row gets an error
    else:
        return None
    if "name" not in sample.named_fields:
        names = sample.find_columns(r"rs\d+") or ([] if "location" in sample.names else locations)
        fields |= {"name": names[0]} if names else {}
    return fields


_VCF = TableSchema(
    "a VCF file", ("chrom", "pos", "id", "ref", "alt"), optional_fields={"info": ("info",)}
)
_POSITION_TABLES = SchemaFamily(
    "a VCF, a BED file or a table of variants' chromosomes and positions",
    [
        TableSchema.from_header(
            "a table of positions",
            {"chrom": _CHROM_ALIASES, "pos": f"{_POSITION_ALIASES}|{_START_ALIASES}"},
            {"start": _START_ALIASES, "end": "end|chromend|stop|end_position"}
            | _LABEL_COLUMNS
            | _POSITION_FIELDS
            | _CHROM_FIELDS,
        ),
        TableSchema.from_values("a table of variants", _find_variant_fields, _LABEL_COLUMNS),
        TableSchema(
            "BED, or positions",
            ("chrom", "pos"),
            positions={"chrom": 0, "pos": 1} | _TRAILING_FIELDS,
            numeric_columns=(1,),
        ),
    ],
    header_hint="chrom and pos (1-based), or chrom, start and end",
)


@dataclass(frozen=True)
class Variants:
    intervals: Intervals
    name: StringArray
    assembly: str | None  # from the file's header, else its coordinates, else its name
    table: TextTable | None = None  # the file's rows, one per variant, with all columns

    def __len__(self) -> int:
        return len(self.intervals)

    def __getitem__(self, rows: BoolArray | IndexArray) -> "Variants":
        table = None if self.table is None else self.table.take(np.arange(len(self))[rows])
        return Variants(self.intervals[rows], self.name[rows], self.assembly, table)


# Choosing among several position columns


def _infer_field_assembly(field: str, preview: str) -> str | None:
    """Infer the assembly from the column's name, or from a PGS Catalog file's comments."""
    if field in _ASSEMBLY_TAGS:
        return field
    key = "HmPOS_build" if field == _HARMONIZED_FIELD else "genome_build"
    if comment := re.search(rf"^\W*{key}=(\w+)", preview, re.MULTILINE):
        return infer_assembly_from_filename(comment[1])
    return "hg38" if field == _HARMONIZED_FIELD else None  # the GWAS Catalog harmonizes to hg38


def _are_fields_equal(table: TextTable, field: str, other: str) -> bool:
    table = table[~(table.is_missing(field) | table.is_missing(other))]
    return bool((table.parse_unique_strings(field) == table.parse_unique_strings(other)).all())


def _select_position_field(
    table: TextTable, assemblies: dict[str, str | None], target_assembly: str | None
) -> str:
    """Select a key of `assemblies`, which maps position fields to their assembly if known."""
    known = [field for field, assembly in assemblies.items() if assembly]
    if matching := [field for field in known if assemblies[field] == target_assembly]:
        return matching[-1]
    unknown: list[str] = []
    for field in assemblies:
        if field not in known and not any(
            _are_fields_equal(table, field, other) for other in known + unknown
        ):
            unknown.append(field)
    choice_count = len(unknown)
    if not target_assembly:
        choice_count += len({assemblies[field] for field in known})
    remedy = "Pass `assembly`, or keep" if known and not target_assembly else "Keep"
    require(
        choice_count < 2,
        f"{table.display_name} has several position columns: "
        f"{', '.join(map(table.get_column_name, unknown + known))}. "
        f"{remedy} only the column in the peaks' assembly.",
        code="ambiguous_column",
    )
    return (unknown + known)[0]


def _bind_position_field(
    table: TextTable, preview: str, target_assembly: str | None
) -> tuple[TextTable, str | None]:
    """Bind "pos" to the column in `target_assembly`, if any. Also return that column's assembly."""
    assemblies = {
        field: _infer_field_assembly(field, preview)
        for field in _POSITION_FIELDS
        if field in table and not table.is_missing(field).all()
    }
    if not assemblies:
        return table, None
    field = _select_position_field(table, assemblies, target_assembly)
    chrom_index = table.fields.get(f"chrom_{field}", table.fields["chrom"])
    fields = {**table.fields, "chrom": chrom_index, "pos": table.fields[field]}
    if assemblies[field]:
        fields.pop("end", None)  # the table's interval may be in another assembly
    return replace(table, fields=fields), assemblies[field]


# Reading


def _drop_unmapped_rows(table: TextTable) -> TextTable:
    """Drop the rows without a single position, which catalogs have for unmapped variants."""
    is_unmapped = table.is_missing("pos")
    if table.fields["pos"] != table.fields.get("start"):
        # Position 0 is a telomere in VCF, and unknown in PLINK's files.
        is_unmapped |= table.match_pattern("pos", r"^\s*0(\.0)?\s*$")
    # The GWAS Catalog lists a haplotype as "100;200", and an interaction as "100 x 200".
    is_multiple = table.match_pattern("pos", r"\d\s*[;x]\s*\d")
    is_dropped = is_unmapped | is_multiple
    require(
        not is_dropped.all(),
        f"{table.display_name} has no variant with a position.",
        code="no_usable_rows",
    )
    for mask, reason, code in (
        (is_multiple, "with several positions", "variants_multiple_positions"),
        (is_unmapped, "without a position", "variants_without_position"),
    ):
        if mask.any():
            count = format_count(int(mask.sum()), "row")
            log_warning(f"{table.display_name}: left out {count} {reason}.", code=code)
    return table[~is_dropped]


def _parse_single_bases(table: TextTable) -> Intervals:
    """Parse the 1-based "pos" field as intervals of one base."""
    fields = table.fields | dict.fromkeys(("start", "end"), table.fields["pos"])
    return replace(table, fields=fields).parse_intervals(one_based=True)


def _parse_ref_lengths(table: TextTable) -> IntArray:
    """Parse the length of each reference allele, also from "TC/-". It is 0 if there is none."""
    if "ref" not in table:
        return np.zeros(len(table), np.int64)
    bases = pc.extract_regex(table.get_column("ref"), r"^\s*(?P<ref>[ACGTNacgtn]+)(?:/|\s*$)")
    return np.asarray(pc.utf8_length(pc.struct_field(bases, 0)).fill_null(0), np.int64)


def _parse_allele_spans(table: TextTable) -> Intervals:
    """Parse intervals that start at the 1-based "pos" and span the reference allele, if any."""
    first_bases = _parse_single_bases(table)
    return replace(first_bases, end=first_bases.start + np.maximum(_parse_ref_lengths(table), 1))


def _parse_info_integers(table: TextTable, key: str) -> IntArray:
    """Parse the absolute value of an INFO key, or 0."""
    values = pc.extract_regex(table.get_column("info"), rf"(?:^|;){key}=-?(?P<value>\d{{1,10}})")
    return np.asarray(pc.struct_field(values, 0).cast("int64").fill_null(0))


def _span_structural_variants(table: TextTable, intervals: Intervals) -> Intervals:
    """Extend symbolic alleles such as <DEL>, which begin after POS, to END or by SVLEN."""
    is_symbolic = table.match_pattern("alt", _SYMBOLIC_SPAN_PATTERN)
    if "info" not in table or not is_symbolic.any():
        return intervals
    start = intervals.start + 1
    end = _parse_info_integers(table, "END")
    end = np.where(end > 0, end, start + _parse_info_integers(table, "SVLEN"))
    table.reject_rows(
        is_symbolic & (end > MAX_COORDINATE), "info", f"whose end exceeds {MAX_COORDINATE:,}"
    )
    has_span = is_symbolic & (end > start)
    return replace(
        intervals,
        start=np.where(has_span, start, intervals.start),
        end=np.where(has_span, end, intervals.end),
    )


def _infer_vcf_assembly(preview: str) -> str | None:
    lengths = {}
    for contig in re.findall(r"^##contig=<(.*)>", preview, re.MULTILINE):
        attributes = dict(re.findall(r"(\w+)=([^,]*)", contig))
        if attributes.get("length", "").isdecimal():
            lengths[attributes.get("ID", "")] = int(attributes["length"])
    reference = re.search(r"^##reference=(.*)", preview, re.MULTILINE)
    reference_assembly = infer_assembly_from_filename(reference[1]) if reference else None
    return infer_assembly_from_lengths(lengths) or reference_assembly


def _read_vcf(path: FilePath, preview: str, keeps_rows: bool) -> Variants:
    """Read variants that span their REF allele. A missing ID becomes "chrom:pos:ref:alt"."""
    table = _drop_unmapped_rows(read_table(path, replace(_VCF, reads_all_columns=keeps_rows)))
    alleles = _parse_allele_spans(table)
    intervals = _span_structural_variants(table, alleles)
    names = table.parse_strings("id")
    is_unnamed = np.isin(names, ("", "."))
    columns = (
        alleles.chrom,
        (alleles.start + 1).astype(str),
        table.parse_strings("ref"),
        table.parse_strings("alt"),
    )
    names[is_unnamed] = list(map(":".join, zip(*(column[is_unnamed] for column in columns))))
    return Variants(intervals, names, _infer_vcf_assembly(preview), table)


def _bind_headerless_fields(table: TextTable) -> TextTable:
    """Bind fields as BED if column 3 is numeric, and otherwise as chromosome, position, name."""
    fields = {"chrom": 0, "pos": 1}
    name_fields = [field for field in _TRAILING_FIELDS if field in table]
    if name_fields and is_value(table.get_column("third")[0].as_py().strip()):
        fields |= {"start": 1, "end": 2}
        name_fields = name_fields[1:]
    # If alleles come first, an identifier may follow them.
    if name_fields and table.match_pattern(name_fields[0], _ALLELES_PATTERN).mean() > 0.5:
        if "end" in fields:
            fields["ref"] = table.fields[name_fields[0]]
        name_fields = [
            field for field in name_fields if table.match_pattern(field, _IDENTIFIER_PATTERN).any()
        ]
    if name_fields:
        fields["name"] = table.fields[name_fields[0]]
    header = ("the chromosome", "column 2", "column 3", *table.header[3:])
    return replace(table, fields=fields, header=header)


def _extract_locations(table: TextTable, field: str) -> pa.StructArray:
    cells = pc.utf8_trim_whitespace(table.get_column(field))
    locations = pc.extract_regex(cells, _LOCATION_PATTERN)
    if field == "location" and 0 < locations.null_count < len(cells):
        return pc.coalesce(locations, pc.extract_regex(cells, _ANY_LOCATION_PATTERN))
    return locations


def _expand_locations(table: TextTable) -> TextTable:
    """Split the "location" field into chrom, pos and "last", the 1-based last base."""
    locations = _extract_locations(table, "location")
    is_missing = table.is_missing("location") | table.match_pattern("location", r"^-$")
    table.reject_rows(
        np.asarray(locations.is_null()) & ~is_missing,
        "location",
        "which has no position. Add the columns chrom and pos, or use names such as chr1:12345",
        code="missing_position",
    )
    chrom, position, last = (column.fill_null("") for column in locations.flatten())
    number_name = f"the number in {table.get_column_name('location') or 'column 1'}"
    header = (*table.header, "the chromosome", number_name, number_name)
    table = table.add_column("chrom", chrom).add_column("pos", position)
    table = table.add_column("last", pc.if_else(pc.equal(last, ""), position, last))
    return replace(table, header=header)


def _has_positions_in_names(table: TextTable, positions: IntArray) -> bool:
    """Test whether most names such as chr1_12345_A_G (1-based) contain these positions."""
    if "name" not in table:
        return False
    matches = _extract_locations(table, "name")
    has_position = np.asarray(matches.is_valid())
    name_positions = matches.drop_null().field("pos").cast("int64").to_numpy()
    return bool(has_position.any() and np.mean(name_positions == positions[has_position]) > 0.5)


def _parse_closed_intervals(table: TextTable, start_field: str, end_field: str) -> Intervals:
    """Parse 1-based bounds. An insertion that ends before its start (VEP) is at its end."""
    start = table.parse_integers(start_field)
    end = table.parse_integers(end_field)
    table = replace(table, fields=table.fields | {"end": table.fields[end_field]})
    if (is_insertion := start == end + 1).any():
        table = table.add_column("start", start - is_insertion)
    else:
        table = replace(table, fields=table.fields | {"start": table.fields[start_field]})
    return table.parse_intervals(one_based=True)


def _are_bounds_closed(table: TextTable, widths: IntArray) -> bool:
    """Test for 1-based bounds by the reference alleles' lengths, or else by the `widths` alone."""
    lengths = _parse_ref_lengths(table)
    closed_count = np.count_nonzero((lengths > 0) & (widths + 1 == lengths) | (widths == -1))
    open_count = np.count_nonzero((lengths > 0) & (widths == lengths))
    if "ref" in table and closed_count != open_count:
        return bool(closed_count > open_count)
    return bool(np.mean(widths == 0) > 0.5)


def _parse_variant_intervals(table: TextTable) -> tuple[Intervals, str]:
    """Parse the variants' intervals. Also describe the inferred coordinate convention."""
    position_convention = f"{table.get_column_name('pos')} as a 1-based position"
    if "last" in table:
        return _parse_closed_intervals(table, "pos", "last"), position_convention
    if "start" not in table or "end" not in table:
        return _parse_allele_spans(table), position_convention
    start = table.parse_integers("start")
    end = table.parse_integers("end")
    # In a table that also has a position, a wide interval is that of a gene or a locus.
    if table.fields["pos"] != table.fields["start"] and np.median(end - start) > 1:
        return _parse_allele_spans(table), position_convention
    start_name = table.get_column_name("start")
    if _are_bounds_closed(table, end - start):
        return _parse_closed_intervals(table, "start", "end"), f"{start_name} as 1-based"
    if _has_positions_in_names(table, start):
        intervals = table.parse_intervals(one_based=True)
        intervals = replace(intervals, end=np.maximum(intervals.end - 1, intervals.start + 1))
        return intervals, f"{start_name} as 1-based, to match {table.get_column_name('name')}"
    convention = f"{start_name} and {table.get_column_name('end')} as 0-based, as in BED"
    return table.parse_intervals(), convention


def _read_position_table(
    path: FilePath, preview: str, target_assembly: str | None, keeps_rows: bool
) -> Variants:
    table = read_table(path, replace(_POSITION_TABLES, reads_all_columns=keeps_rows))
    assembly = None
    if "location" in table:
        table = _expand_locations(table)
    elif table.schema.positions:
        table = _bind_headerless_fields(table)
    else:
        table, assembly = _bind_position_field(table, preview, target_assembly)
    if vep_comment := re.search(r"^## assembly version (\S+)", preview, re.MULTILINE):
        assembly = infer_assembly_from_filename(vep_comment[1])
    table = _drop_unmapped_rows(table)
    intervals, convention = _parse_variant_intervals(table)
    log_info(f"{table.display_name}: read {convention}.", code="coordinate_convention")
    names = table.parse_strings("name") if "name" in table else np.full(len(table), "", object)
    is_unnamed = np.isin(names, (*MISSING_VALUES, "NA", "-"))
    coordinates = zip(intervals.chrom[is_unnamed], intervals.start[is_unnamed].tolist())
    names[is_unnamed] = [f"{chrom}:{start + 1}" for chrom, start in coordinates]
    # A column name such as varID_hg38 gives the assembly, if its values repeat the positions.
    if not assembly and _has_positions_in_names(table, intervals.start + 1):
        assembly = infer_assembly_from_filename(table.get_column_name("name"))
        if not assembly and (gtex_build := re.search(r"_b(37|38)$", names[0])):
            assembly = infer_assembly_from_filename(f"GRCh{gtex_build[1]}")
    return Variants(intervals, names, assembly, table)


def read_variants(
    path: FilePath, target_assembly: str | None = None, *, keeps_rows: bool = False
) -> Variants:
    """Read each distinct variant, in file order. A missing name becomes "chr1:12345" (1-based).

    `target_assembly` selects the column of a table that has positions in several assemblies.
    With `keeps_rows`, repeated variants remain, and `Variants.table` is set.
    """
    with spool_to_file(path) as file:
        preview = TableSource(file).read_preview(MAX_LINE_LENGTH)
        if _VCF_HEADER_PATTERN.search(preview):
            variants = _read_vcf(file, preview, keeps_rows)
        else:
            variants = _read_position_table(file, preview, target_assembly, keeps_rows)
    assembly = (
        variants.assembly
        or infer_assembly_from_extents(variants.intervals.compute_extents())
        or infer_assembly_from_filename(path)
    )
    if keeps_rows:
        return replace(variants, assembly=assembly)
    codes = pa.array(variants.name, pa.string()).dictionary_encode().indices.to_numpy()
    rows, _ = factorize_keys(variants.intervals.compute_hashes() + hash_integers(codes))
    return Variants(variants.intervals[rows], variants.name[rows], assembly)
