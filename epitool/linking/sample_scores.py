"""Scoring of many samples on their shared elements, with the code that scores one sample."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from epitool.errors import UserError, locate_write_errors, require
from epitool.formats.files import FilePath
from epitool.formats.links import ScoredLinks
from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.ingest.samples import read_sample_for_features
from epitool.linking.abc_calls import log_abc_setup
from epitool.linking.inputs import bind_predictor, drop_unused_inputs, log_link_setup
from epitool.linking.pair_filter import PairFilter
from epitool.linking.quality import MIN_DEPTH, SampleQuality, check_sample, log_low_depth_samples
from epitool.linking.sample_linker import SampleLinker, SharedLinker
from epitool.linking.scoring import (
    Linker,
    LinkSelection,
    ScoredCandidates,
    round_scores,
    select_links,
)
from epitool.predictor.predictor import BoundPredictor, Predictor
from epitool.runtime.progress import log_warning
from epitool.sample.inputs import open_sample_files
from epitool.sample.messages import SampleMessages
from epitool.sample.optional_inputs import CONTACTS
from epitool.sample.sample import Sample
from epitool.sample.sample_set import SampleSet
from epitool.sample.sample_set_inputs import SampleSetInputs, read_sample_set
from epitool.settings import LINK_MODEL
from epitool.store.store import StorePath
from epitool.training.predictors import open_model

_BLOCK_SCORES = 2_000_000
_MAX_CACHED_LINKERS = 8


@dataclass(frozen=True)
class ScoreBlock:
    """Pairs of a shared element and a gene, with their scores in every sample."""

    element_indices: IndexArray
    gene_indices: IndexArray
    scores: FloatArray  # (pairs, samples); NaN where a sample does not cover the chromosome
    thresholds: FloatArray  # (pairs, samples): the model's, or NaN

    def __len__(self) -> int:
        return len(self.scores)


class SampleScorer:
    def __init__(
        self, sample_set: SampleSet, predictor: Predictor, pair_filter: PairFilter | None = None
    ) -> None:
        self.sample_set = sample_set
        self.predictor = predictor
        self.messages = SampleMessages()
        self.qualities: dict[str, SampleQuality] = {}  # by sample, from `check_samples`
        shared_sample = Sample(reference=sample_set.reference, candidate_peaks=sample_set.elements)
        self.shared_linker = SharedLinker(
            sample_set.candidates,
            BoundPredictor(predictor, shared_sample, None),
            pair_filter or PairFilter(),
            any(member.data.has_input(CONTACTS) for member in sample_set.members),
        )
        self._linkers: dict[str, SampleLinker] = {}
        self._expression: dict[str, FloatArray] = {}

    def get_linker(self, index: int) -> SampleLinker:
        """Bind the model to one sample. Only a few linkers are cached, since each is large."""
        name = self.sample_set.names[index]
        if name not in self._linkers:
            if len(self._linkers) == _MAX_CACHED_LINKERS:
                self._linkers.popitem()  # the newest, since samples are visited cyclically
            with self.messages.attribute_to(name):
                loaded = self.sample_set.load_sample(index)
                bound = bind_predictor(self.predictor, loaded.sample, loaded.candidates)
                local = Linker(loaded.candidates, bound)
                self._expression[name] = local.expression.probability
                if local.is_abc:
                    log_abc_setup(loaded.sample, loaded.candidates)
            self._linkers[name] = SampleLinker.from_local(
                local, self.shared_linker, loaded.local_indices
            )
        return self._linkers[name]

    @property
    def expression_probabilities(self) -> FloatArray:
        """Each gene's probability of being expressed, with shape (genes, samples)."""
        names = self.sample_set.names
        for index, name in enumerate(names):
            if name not in self._expression:
                self.get_linker(index)
        return np.column_stack([self._expression[name] for name in names])

    def check_samples(self, validate: bool = True) -> None:
        """Check every sample as a single one is checked, and drop those that are too shallow."""
        reasons = {}
        for index, name in enumerate(self.sample_set.names):
            linker = self.get_linker(index)
            try:
                self.qualities[name] = check_sample(linker.local, validate, logs_low_depth=False)
            except UserError as error:
                if error.code != "shallow_sample":
                    raise
                read_count = round(linker.local.candidates.elements.signal.sum())
                depth = round(read_count / linker.local.activity_index.genome_share)
                reasons[name] = f"{read_count:,} reads, or {depth:,} per genome"
                del self._linkers[name]
        log_low_depth_samples(self.qualities.values())
        self.sample_set = self.sample_set.skip_samples(reasons)
        skipped = self.sample_set.skipped
        if not skipped:
            return
        message = (
            f"{len(skipped):,} of {len(skipped) + len(self.sample_set):,} samples are too shallow "
            f"to score: {', '.join(f'{name} ({reason})' for name, reason in skipped.items())}. The "
            f"minimum is {MIN_DEPTH:,} reads in elements per genome. Pool cells or replicates, or "
            "use `validate=False`."
        )
        require(self.sample_set, message, code="shallow_sample")
        log_warning(f"{message} The other samples are scored.", code="samples_skipped")

    def build_links(
        self,
        element_indices: IndexArray,
        gene_indices: IndexArray,
        score: FloatArray,
        **columns: Any,
    ) -> ScoredLinks:
        """Add coordinates and names to pairs, for `build_link_table`."""
        scored = ScoredCandidates(element_indices, gene_indices, score, score)
        return self.shared_linker.build_links(scored, **columns)

    def _select_pairs(
        self, selection: LinkSelection, genes: BoolArray | None, elements: BoolArray | None
    ) -> tuple[IndexArray, IndexArray]:
        """Return the pairs that any sample selects, sorted by gene and element position."""
        candidates = self.sample_set.candidates
        if selection.everything and not selection.top:
            _, max_distance = self.shared_linker.distance_range
            if (mask := self.shared_linker.element_mask) is not None:
                elements = mask if elements is None else mask & elements
            pairs = candidates.iter_pairs(max_distance, genes=genes, elements=elements)
            blocks = [
                np.array([block.element_indices, block.gene_indices], np.int32)
                for block in map(self.shared_linker.drop_near_pairs, pairs)
            ]
            element_indices, gene_indices = np.hstack([np.empty((2, 0), np.int32), *blocks])
            return element_indices, gene_indices
        element_count = len(candidates.elements.intervals)
        keys = np.empty(0, np.int64)
        for index in range(len(self.sample_set)):
            scored = (
                self.get_linker(index)
                .restrict_to(selection)
                .iter_scored(genes, elements, selection)
            )
            links = select_links(scored, selection, per_gene=genes is not None)
            keys = np.union1d(keys, links.gene_indices * element_count + links.element_indices)
        gene_indices, element_indices = np.divmod(keys, element_count)
        sites = candidates.start_sites.start[gene_indices]
        order = np.lexsort((sites, candidates.elements.intervals.contig[element_indices]))
        return element_indices[order], gene_indices[order]

    def iter_blocks(
        self,
        selection: LinkSelection,
        genes: BoolArray | None = None,
        elements: BoolArray | None = None,
    ) -> Iterator[ScoreBlock]:
        """Yield the pairs that `selection` selects in any sample, with the scores of all samples.

        `genes` and `elements` are masks, and change no score. A gene's pairs are consecutive and in
        one block. There is at least one block, which may be empty.
        """
        element_indices, gene_indices = self._select_pairs(selection, genes, elements)
        sample_count = len(self.sample_set)
        pair_count = len(gene_indices)
        # A threshold depends on the tracks that cover the gene's chromosome.
        thresholds = np.full((len(self.sample_set.candidates.genes), sample_count), np.nan)
        with tempfile.TemporaryFile() as spool:
            for index in range(sample_count):
                scored = self.get_linker(index).score_indices(element_indices, gene_indices)
                thresholds[gene_indices, index] = scored.threshold
                with locate_write_errors(tempfile.gettempdir()):
                    spool.write(scored.score.astype(np.float32).data)
                    spool.flush()
            for rows in _split_between_genes(gene_indices, _BLOCK_SCORES // sample_count):
                scores = np.empty((sample_count, rows.stop - rows.start), np.float32)
                for index, sample_scores in enumerate(scores):
                    spool.seek(scores.itemsize * (index * pair_count + rows.start))
                    spool.readinto(sample_scores.data)
                yield ScoreBlock(
                    element_indices[rows].astype(np.int64),
                    gene_indices[rows].astype(np.int64),
                    round_scores(scores.astype(float)).T,
                    thresholds[gene_indices[rows]],
                )


def _split_between_genes(gene_indices: IndexArray, size: int) -> list[slice]:
    """Split consecutive genes into at least one slice, of about `size` pairs each."""
    gene_starts = np.flatnonzero(np.diff(gene_indices, prepend=-1))
    starts = gene_starts[np.diff(gene_starts // size, prepend=0) > 0].tolist()
    return list(map(slice, [0, *starts], [*starts, len(gene_indices)]))


def open_sample_scorer(
    inputs: SampleSetInputs,
    *,
    model: FilePath = LINK_MODEL,
    store: StorePath = None,
    pair_filter: PairFilter | None = None,
    validate: bool = True,
    **keywords: Any,
) -> SampleScorer:
    """Read many samples and load the model. `keywords` are those of `open_sample_files`."""
    require(
        keywords.get("genome") is None or keywords.get("ctcf_sites") is None,
        "`genome` and `ctcf_sites` are mutually exclusive.",
        code="conflicting_options",
    )
    with (
        open_model(model, store, uses_default_store=False) as opened_model,
        open_sample_files(**keywords) as files,
    ):
        predictor = opened_model.predictor
        spec = predictor.card.feature_spec
        read = partial(read_sample_for_features, spec, store=opened_model.store)
        sample_set = read_sample_set(inputs, drop_unused_inputs(files, predictor), read)
        predictor.preload()
    pair_filter = pair_filter or PairFilter()
    pair_filter.validate_regions(sample_set.candidates, sample_set.reference.assembly)
    scorer = SampleScorer(sample_set, predictor, pair_filter)
    log_link_setup(scorer.shared_linker, "tsv", None)
    scorer.check_samples(validate)
    return scorer
