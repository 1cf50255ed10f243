"""PEP's word model: a region is the TF-IDF-weighted sum of its 6-mers' word2vec vectors."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from epitool.features.base import FeatureColumn, Features, SequenceRegions
from epitool.features.pep import VOCABULARY, count_words, encode_words
from epitool.genome import DnaArray, FloatArray, IndexArray
from epitool.genome.pairs import ANCHOR_NAMES
from epitool.runtime import parallel

_DIMENSIONS = 300
_WINDOW = 20
_MIN_COUNT = 10
_MAX_SENTENCE_LENGTH = 10_000  # word2vec's limit; longer regions are split


def _iter_sentences(regions: SequenceRegions) -> Iterator[IndexArray]:
    for sequence in chain.from_iterable(regions.iter_blocks()):
        tokens = encode_words(sequence)
        for sentence in parallel.split_range(len(tokens), _MAX_SENTENCE_LENGTH):
            yield tokens[sentence]


def _train_word_vectors(regions: SequenceRegions, seed: int) -> FloatArray:
    """Return (words, _DIMENSIONS) vectors, zero for words with under _MIN_COUNT occurrences."""
    # A local import, because scoring and the other tree models do not need PyTorch.
    from epitool.models.neural.word2vec import train_vectors

    return train_vectors(
        partial(_iter_sentences, regions),
        vocabulary_size=len(VOCABULARY),
        dimensions=_DIMENSIONS,
        window=_WINDOW,
        min_count=_MIN_COUNT,
        seed=seed,
    )


def _compute_idf(regions: SequenceRegions) -> FloatArray:
    """Return each word's smoothed inverse document frequency. A region is a document."""
    document_counts = sum((count_words(block) > 0).sum(axis=0) for block in regions.iter_blocks())
    return (np.log((1 + len(regions.lengths)) / (1 + document_counts)) + 1).astype(np.float32)


def fit_vectors(anchors: Sequence[SequenceRegions], seed: int) -> dict[str, FloatArray]:
    """Return IDF-weighted word vectors by anchor name, from only the regions that pairs use."""

    def fit_anchor(regions: SequenceRegions) -> FloatArray:
        regions = regions.drop_unused()
        return _train_word_vectors(regions, seed) * _compute_idf(regions)[:, None]

    return dict(zip(ANCHOR_NAMES, parallel.map_parallel(fit_anchor, anchors)))


def _average_vectors(vectors: FloatArray, sequences: list[DnaArray]) -> FloatArray:
    counts = count_words(sequences).astype(float)
    return counts @ vectors / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def embed_regions(anchors: Sequence[SequenceRegions], vectors: dict[str, FloatArray]) -> Features:
    """Return each pair's mean enhancer word vector, followed by its mean promoter word vector."""
    embeddings = [
        regions.map_to_pairs(partial(_average_vectors, vectors[name]))
        for name, regions in zip(ANCHOR_NAMES, anchors)
    ]
    columns = tuple(
        FeatureColumn("words", name, str(index))
        for name in ANCHOR_NAMES
        for index in range(_DIMENSIONS)
    )
    return Features(columns, np.hstack(embeddings))
