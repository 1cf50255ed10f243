"""A PyTorch dataset of one-hot pairs, which holds each distinct window once, a byte per base."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from epitool.genome import IntArray
from epitool.genome.intervals import factorize_keys
from epitool.genome.pairs import Elements, Pairs
from epitool.models.augmentation import ShardRows
from epitool.models.neural.batches import DeviceElements
from epitool.models.neural.layers import encode_channels


class PairItem(NamedTuple):
    enhancer: Tensor
    promoter: Tensor
    label: Tensor


class _StackedItems(Sequence[PairItem]):
    """Items that are rows of three tensors, so that collating them needs no copy."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> Any:
        item_type = _StackedItems if isinstance(index, slice) else PairItem
        return item_type(*(tensor[index] for tensor in self.tensors))


def _collate_items(items: Sequence[PairItem], *, collate_fn_map: object = None) -> PairItem:
    if isinstance(items, _StackedItems):
        return PairItem(*items.tensors)
    return PairItem(*(torch.stack(column) for column in zip(*items)))


# The extension point that the documentation of `default_collate` describes.
default_collate_fn_map[PairItem] = _collate_items


def _deduplicate_windows(elements: Elements, keeps_flanks: bool) -> Elements:
    """Keep the windows that the pairs use. Equal ones, as in two cell lines, are merged."""
    used, index = np.unique(elements.index, return_inverse=True)
    sequence = elements.required_sequence
    flank = elements.flank if keeps_flanks else None
    index_by_digest: dict[int, int] = {}
    window_ids = np.empty(len(used), np.uint64)
    for row, element in enumerate(used):
        digest = xxhash.xxh3_128(sequence[element].data)
        if flank is not None:
            digest.update(flank[element].data)
        window_ids[row] = index_by_digest.setdefault(digest.intdigest(), len(index_by_digest))
    first_rows, window_index = factorize_keys(window_ids)
    distinct_rows = used[first_rows]
    return Elements(
        window_index[index],
        elements.identity[distinct_rows],
        elements.length,
        sequence=sequence[distinct_rows],
        flank=None if flank is None else flank[distinct_rows],
    )


class OneHotPairs(Dataset[PairItem]):
    """An item per pair or, with `shards`, per shard row. A shift reads the flanks if `shift`."""

    labels: IntArray

    def __init__(self, pairs: Pairs, shards: ShardRows | None = None, shift: bool = False) -> None:
        self._anchors = [
            DeviceElements(_deduplicate_windows(elements, shift), "cpu", rotate=not shift)
            for elements in pairs.anchors
        ]
        pair_indices = shards.pair if shards else np.arange(len(pairs))
        self._pair_indices = torch.as_tensor(pair_indices.astype(np.int64))
        self._augmentation = None
        if shards:
            self._augmentation = torch.as_tensor(np.column_stack([shards.shift, shards.strand]))
        self.labels = pairs.labels[pair_indices]
        self._labels = torch.as_tensor(self.labels, dtype=torch.float32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> PairItem:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[PairItem]:
        """Decode several items at once. `DataLoader` calls this for each batch."""
        rows = torch.as_tensor(np.asarray(indices, np.int64))
        augmentation = None if self._augmentation is None else self._augmentation[rows]
        enhancers, promoters = (
            encode_channels(anchor.get_windows(self._pair_indices[rows], augmentation))
            for anchor in self._anchors
        )
        return _StackedItems(enhancers, promoters, self._labels[rows])
