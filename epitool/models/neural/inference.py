"""Network inference that encodes each distinct element once."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from epitool.genome import DnaArray, FloatArray, IndexArray
from epitool.genome.pairs import Pairs
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.networks import Network
from epitool.runtime import parallel

# Every batch of elements is padded to this size, so that rounding does not depend on other rows.
_ENCODE_BATCH_SIZE = 256
_CACHE_BYTES = 2**28  # per anchor
_COMBINE_BATCH_VALUES = 2**18  # fits in the CPU cache


class _EncodingCache:
    """One anchor's element encodings, keyed by sequence. It is cleared when it is full."""

    def __init__(self, network: Network, anchor: int, length: int, device: str) -> None:
        self._encode = lambda codes: network.encode_element(
            anchor, torch.as_tensor(codes, device=device)
        )
        probe = self._encode(np.zeros((1, length), np.uint8))
        capacity = max(_CACHE_BYTES // probe.nbytes, _ENCODE_BATCH_SIZE)
        self.encodings = probe.new_empty((capacity, *probe.shape[1:]))
        self._slots: dict[int, int] = {}

    def load_elements(self, sequences: DnaArray, indices: IndexArray) -> Tensor:
        """Encode the uncached `sequences[indices]`, and return each index's row of `encodings`.

        The number of distinct `indices` must not exceed len(encodings).
        """
        elements, inverse = np.unique(indices, return_inverse=True)
        keys = [xxhash.xxh3_128_intdigest(sequences[element].data) for element in elements]
        if len(self._slots) + len(set(keys) - self._slots.keys()) > len(self.encodings):
            self._slots.clear()
        misses = {key: element for key, element in zip(keys, elements) if key not in self._slots}
        first_slot = len(self._slots)
        missed_elements = np.array(list(misses.values()))
        free_rows = self.encodings[first_slot:]
        for rows in parallel.split_range(len(misses), _ENCODE_BATCH_SIZE):
            batch = self._encode(sequences[np.resize(missed_elements[rows], _ENCODE_BATCH_SIZE)])
            free_rows[rows] = batch[: rows.stop - rows.start]
        self._slots.update(zip(misses, range(first_slot, first_slot + len(misses))))
        slots = np.array([self._slots[key] for key in keys])
        return torch.as_tensor(slots[inverse], device=self.encodings.device)


class NetworkScorer:
    """Caches encodings across calls, so that a streamed table encodes each element once."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        self._network = network.eval()
        self._hardware = hardware
        self._caches: list[_EncodingCache] = []

    @torch.no_grad()
    def __call__(self, pairs: Pairs) -> FloatArray:
        """Return the float64 sigmoid of each pair's logit."""
        device = self._hardware.device
        logits = torch.empty(len(pairs), device=device)
        with self._hardware.configure_torch(self._network), self._hardware.autocast():
            if not self._caches:
                self._caches = [
                    _EncodingCache(self._network, anchor, elements.length, device)
                    for anchor, elements in enumerate(pairs.anchors)
                ]
            capacity = min(len(cache.encodings) for cache in self._caches)
            for chunk in parallel.split_range(len(pairs), capacity):
                self._fill_logits(pairs, chunk, logits[chunk])
        return torch.sigmoid(logits.cpu().double()).numpy()

    def _fill_logits(self, pairs: Pairs, chunk: slice, logits: Tensor) -> None:
        enhancers, promoters = self._caches
        enhancer_slots, promoter_slots = (
            cache.load_elements(elements.required_sequence, elements.index[chunk])
            for cache, elements in zip(self._caches, pairs.anchors)
        )
        batch_size = max(_COMBINE_BATCH_VALUES // enhancers.encodings[0].numel(), 32)
        if not logits.is_cpu:
            batch_size *= 16
        for rows in parallel.split_range(len(logits), batch_size):
            enhancer = enhancers.encodings.index_select(0, enhancer_slots[rows])
            promoter = promoters.encodings.index_select(0, promoter_slots[rows])
            logits[rows] = self._network.combine_encodings(enhancer, promoter)
