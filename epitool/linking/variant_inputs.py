"""Loading variants in the assembly of the genes and peaks, with their fine-mapping columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.chains import LiftoverChain
from epitool.formats.consequences import Consequence, parse_consequences, read_cds_consequences
from epitool.formats.files import FilePath, get_display_name, spool_to_file
from epitool.formats.fine_mapping import FineMapping, find_variant_ids, parse_fine_mapping
from epitool.formats.tables.table import format_count
from epitool.formats.variant_columns import merge_repeated_rows
from epitool.formats.variants import Variants, read_variants
from epitool.genome import BoolArray
from epitool.genome.assemblies import normalize_contig_name, resolve_assembly
from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals
from epitool.linking.prioritization import CodingEffects
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample import Reference, Sample
from epitool.sample.validation.pairs import validate_contig_bounds


def _validate_assembly(
    intervals: Intervals,
    assembly: str | None,
    name: str,
    reference: Reference,
    peaks: Intervals | None,
) -> None:
    others = "genes" if peaks is None else "peaks"
    if assembly and reference.assembly and assembly != reference.assembly:
        chain_name = f"{assembly}To{reference.assembly.capitalize()}.over.chain.gz"
        raise UserError(
            f"Assemblies differ: {name} is {assembly}, but the {others} are {reference.assembly}. "
            f'Lift the variants with `chain="{chain_name}"`.',
            code="assembly_mismatch",
        )
    try:
        validate_contig_bounds(reference.assembly, [intervals], name)
    except UserError as error:
        message = f"{error} To lift the variants, provide `chain`."
        raise UserError(message, code=error.code) from None
    if peaks is not None:
        validate_contig_bounds(assembly, [peaks], "The peaks")
    if not assembly:
        log_info(
            f"{name} does not declare an assembly; assuming that of the {others}"
            + (f", {reference.assembly}." if reference.assembly else "."),
            code="assembly_assumed",
        )
    elif not reference.assembly:
        log_info(
            f"{name} is {assembly}; assuming that the {others} are too.", code="assembly_assumed"
        )


@dataclass(frozen=True)
class VariantFile:
    """Every row of a file of variants, in the file's own assembly."""

    display_name: str
    variants: Variants
    chain: LiftoverChain | None

    @classmethod
    def read(cls, path: FilePath, chain_path: FilePath | None, assembly: str | None) -> Self:
        """Read `path`. `assembly` is that of the genes and peaks, if it is known."""
        chain = None
        if chain_path:
            with spool_to_file(chain_path) as spooled_path:
                chain = LiftoverChain(spooled_path)
        variants = read_variants(
            path, chain.source_assembly if chain else assembly, keeps_rows=True
        )
        return cls(get_display_name(path), variants, chain)

    @property
    def target_assembly(self) -> str | None:
        return self.chain.target_assembly if self.chain else self.variants.assembly

    def _lift(self, intervals: Intervals, chain: LiftoverChain) -> tuple[Intervals, BoolArray]:
        name = self.display_name
        source_name = f"the source of {chain.display_name}"
        resolve_assembly({name: self.variants.assembly, source_name: chain.source_assembly})
        validate_contig_bounds(chain.source_assembly, [intervals], name)
        intervals, is_lifted = chain.lift_intervals(intervals)
        require(
            is_lifted.any(),
            f"{chain.display_name} lifts none of the {len(intervals):,} variants.",
            code="liftover_failed",
        )
        target = f" to {chain.target_assembly}" if chain.target_assembly else ""
        log_info(
            f"{name}: lifted {format_count(int(is_lifted.sum()), 'variant')}{target} with "
            f"{chain.display_name}. Output coordinates are in the chain's target assembly.",
            code="variants_lifted",
        )
        if not is_lifted.all():
            log_warning(
                f"{(~is_lifted).sum():,} of {len(intervals):,} variants do not lift and are "
                "omitted.",
                code="unlifted_rows",
            )
        return intervals, is_lifted

    def _convert(
        self, intervals: Intervals, reference: Reference, peaks: Intervals | None
    ) -> tuple[Intervals, BoolArray]:
        """Return `intervals` in the reference's assembly, and which of them exist there."""
        if reference.is_human:
            # PLINK and most GWAS call the X chromosome 23.
            contigs = tuple(
                "chrX" if normalize_contig_name(contig) == "23" else contig
                for contig in intervals.contigs
            )
            intervals = replace(intervals, contigs=contigs)
        name = self.display_name
        is_kept = np.ones(len(intervals), bool)
        if self.chain:
            intervals, is_kept = self._lift(intervals, self.chain)
            name = f"{name}, lifted by {self.chain.display_name},"
        _validate_assembly(intervals[is_kept], self.target_assembly, name, reference, peaks)
        return intervals, is_kept

    def load_variants(self, reference: Reference, peaks: Intervals | None) -> Variants:
        """Return a row per variant, trait and set, in the reference's assembly."""
        variants = merge_repeated_rows(self.variants)
        intervals, is_kept = self._convert(variants.intervals, reference, peaks)
        return replace(variants, intervals=intervals, assembly=self.target_assembly)[is_kept]

    def load_fine_mapping(self, reference: Reference, peaks: Intervals | None) -> FineMapping:
        """Return the variants in the reference's assembly. Sets are formed before any liftover."""
        variants = parse_fine_mapping(self.variants)
        intervals, is_kept = self._convert(variants.intervals, reference, peaks)
        lost_sets = np.setdiff1d(variants.set_indices, [-1, *variants.set_indices[is_kept]])
        if len(lost_sets):
            log_warning(
                f"Omitted {format_count(len(lost_sets), 'set')} of which no variant lifts, such as "
                f"{variants.set_names[lost_sets[0]].as_py()!r}.",
                code="omitted_sets",
            )
        return replace(variants, intervals=intervals)[is_kept]

    def load_coding_effects(
        self, variants: FineMapping, genes: Genes, gene_path: FilePath | None
    ) -> CodingEffects:
        """Read the file's own annotation of `variants` or, without one, the CDS of `gene_path`."""
        assert self.variants.table is not None
        consequences = parse_consequences(self.variants.table)
        if consequences is not None:
            ids = find_variant_ids(self.variants)
        else:
            consequences = read_cds_consequences(gene_path, variants.intervals) if gene_path else []
            ids = variants.variant_ids
            if not consequences:
                log_info(
                    "No variant is annotated as coding. To count those for their own gene, add "
                    "VEP's columns Consequence and SYMBOL, or provide a GTF file as `genes`.",
                    code="no_coding_annotation",
                )
        row_by_id = np.full(len(self.variants), -1)
        row_by_id[variants.variant_ids] = np.arange(len(variants))
        consequences = [
            Consequence(int(ids[row]), names, is_splice)
            for row, names, is_splice in consequences
            if row_by_id[ids[row]] >= 0
        ]
        rows = row_by_id[[consequence.row for consequence in consequences]]
        return CodingEffects.from_consequences(consequences, variants.intervals[rows], genes)


def load_variants(path: FilePath, chain_path: FilePath | None, sample: Sample) -> Variants:
    """Read variants, and return a row per variant, trait and set in the sample's assembly."""
    peaks = None if sample.candidate_peaks is None else sample.candidate_peaks.intervals
    variant_file = VariantFile.read(path, chain_path, sample.reference.assembly)
    return variant_file.load_variants(sample.reference, peaks)
