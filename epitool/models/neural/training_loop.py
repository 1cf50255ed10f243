"""The training loop for every network, protocol and device, and its safetensors checkpoints."""

import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from epitool.errors import require
from epitool.genome import IntArray
from epitool.genome.pairs import Pairs
from epitool.models.augmentation import ShardRows
from epitool.models.base import Epoch
from epitool.models.neural.batches import DeviceElements, make_batch_slices, make_epoch_order
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.kernels.buffers import allocate_tensor
from epitool.models.neural.networks import Network
from epitool.models.neural.training_step import CudaGraphStep, Trainer
from epitool.registry import NetworkParameters
from epitool.runtime import parallel
from epitool.runtime.digests import compute_file_digest
from epitool.runtime.progress import Progress, log_info, log_warning

# Per second of training. This is about 1% of a disk's write throughput.
_CHECKPOINT_BYTES_PER_SECOND = 6e6
_MAX_FROZEN_BYTES = 4 * 2**30  # larger frozen branch outputs are recomputed per batch
_FROZEN_BATCH_SIZE = 200


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    host_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    storages = set()
    for name, tensor in host_tensors.items():
        if (address := tensor.untyped_storage().data_ptr()) in storages:
            host_tensors[name] = tensor.clone()  # safetensors rejects tied weights
        storages.add(address)
    try:
        save_file(host_tensors, path, metadata)
    except SafetensorError as error:
        # safetensors gives the errno only in its message. `save` would raise an OSError from the
        # write, but it holds a second copy of the tensors in memory.
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    # safetensors renames a private temporary file, which other users of the store could not read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def is_checkpoint_due(state: Mapping[str, Tensor], unsaved_seconds: float) -> bool:
    """Check the write budget: a short epoch can take less time than its checkpoint."""
    byte_count = sum(tensor.nbytes for tensor in state.values())
    return byte_count <= unsaved_seconds * _CHECKPOINT_BYTES_PER_SECOND


def save_checkpoint(directory: Path, state: Mapping[str, Tensor], history: list[Epoch]) -> None:
    """Replace the checkpoint. Its filename includes a digest, as safetensors has no checksum."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / "draft"
    try:
        write_tensors(temporary_path, state, {"history": msgspec.json.encode(history).decode()})
        filename = f"{len(history):06d}-{compute_file_digest(temporary_path)}.safetensors"
        temporary_path.replace(directory / filename)
    finally:
        temporary_path.unlink(missing_ok=True)
    for path in directory.iterdir():
        if path.name != filename:
            path.unlink()


def load_checkpoint(directory: Path) -> tuple[dict[str, Tensor] | None, list[Epoch]]:
    """Return the state and history of the latest intact checkpoint, or (None, [])."""
    for path in sorted(directory.glob("*-*.safetensors"), reverse=True):
        if path.stem.endswith(compute_file_digest(path)):
            with safe_open(path, "pt") as file:
                history = msgspec.json.decode(file.metadata()["history"], type=list[Epoch])
            return load_file(path), history
        log_warning(
            f"Checkpoint {path} does not match its digest. Training does not resume from it.",
            code="corrupt_checkpoint",
        )
    return None, []


class _DevicePairs:
    """The training pairs on the device, with the cached outputs of frozen branches."""

    def __init__(self, pairs: Pairs, trainer: Trainer, rotate: bool) -> None:
        device = trainer.hardware.device
        self._trainer = trainer
        self._anchors = [DeviceElements(elements, device, rotate) for elements in pairs.anchors]
        self._labels = torch.as_tensor(pairs.labels, device=device).float()
        # Per anchor: the branch output for each distinct element, and each pair's row in it.
        self._branch_outputs: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def cache_branch_outputs(self) -> None:
        anchors = self._anchors
        branches = [self._trainer.network.get_branch(index) for index in range(len(anchors))]
        with self._trainer.hardware.autocast():
            probes = [branch(anchor.codes[:1]) for branch, anchor in zip(branches, anchors)]
            sizes = [
                len(anchor.index.unique()) * probe.nbytes for anchor, probe in zip(anchors, probes)
            ]
            if sum(sizes) > _MAX_FROZEN_BYTES:
                return
            for branch, anchor, probe in zip(branches, anchors, probes):
                elements, pair_rows = anchor.index.unique(return_inverse=True)
                shape = (len(elements), *probe.shape[1:])
                outputs = allocate_tensor(shape, probe.dtype, probe.device)
                for rows in parallel.split_range(len(elements), _FROZEN_BATCH_SIZE):
                    outputs[rows] = branch(anchor.codes[elements[rows]])
                self._branch_outputs.append((outputs, pair_rows))

    def _get_bounds(self, indices: Tensor, augmentation: Tensor | None) -> Tensor | None:
        if not self._trainer.network.uses_bounds:
            return None
        enhancer, promoter = (anchor.get_bounds(indices, augmentation) for anchor in self._anchors)
        if enhancer is None or promoter is None:
            return None
        return torch.stack([enhancer, promoter], 1)

    def train_batch(self, batch: Tensor) -> Tensor:
        """Return the loss on (rows, 1) pair indices, or on (rows, 3) with shifts and strands."""
        indices = batch[:, 0]
        augmentation = batch[:, 1:] if batch.shape[1] > 1 else None
        bounds = self._get_bounds(indices, augmentation)
        is_encoded = bool(self._branch_outputs) and augmentation is None
        if is_encoded:
            inputs = [
                outputs.index_select(0, rows[indices]) for outputs, rows in self._branch_outputs
            ]
        else:
            inputs = [anchor.get_windows(indices, augmentation) for anchor in self._anchors]
        return self._trainer.step(inputs[0], inputs[1], self._labels[indices], bounds, is_encoded)


def _compute_mean_loss(total_loss: Tensor, step_count: int) -> float:
    mean_loss = float(total_loss) / step_count
    require(
        math.isfinite(mean_loss),
        f'The training loss is {mean_loss}. Reduce `learning_rate`, or use `precision="fp32"`.',
        code="non_finite_loss",
    )
    return mean_loss


def _run_epoch(
    step: Callable[[Tensor], Tensor], rows: Tensor, batch_size: int, progress: Progress, title: str
) -> float:
    """Train on `rows` in their order, and return the mean loss."""
    total_loss = torch.zeros((), device=rows.device)
    batches = make_batch_slices(len(rows), batch_size)
    for step_count, batch in enumerate(batches, 1):
        total_loss += step(rows[batch])
        progress.completed += batch.stop - batch.start
        if progress.is_update_due():
            progress.log_state(f"{title}, loss {_compute_mean_loss(total_loss, step_count):.4f}")
    return _compute_mean_loss(total_loss, len(batches))


def _shuffle_rows(
    pairs: Pairs, shards: ShardRows | None, balanced: bool, rng: np.random.Generator
) -> IntArray:
    """Return one epoch's (rows, 1) pair indices or, from `shards`, its (pair, shift, strand)."""
    rows = np.arange(len(pairs))[:, None]
    if shards:
        rows = np.column_stack([shards.pair, shards.shift, shards.strand])
    return rows[make_epoch_order(pairs.labels[rows[:, 0]], balanced, rng)]


def train_network(
    network: Network,
    pairs: Pairs,
    shards: ShardRows | None,
    settings: NetworkParameters,
    hardware: Hardware,
    *,
    seed: int,
    checkpoint_directory: Path,
    description: str,
) -> list[Epoch]:
    """Train for `augment_epochs` on `shards`, then `epochs` on `pairs`, resuming any checkpoint.

    Each epoch is seeded by `seed` and its number, so a resumed fit equals an uninterrupted one.
    """
    state, history = load_checkpoint(checkpoint_directory)
    trainer = Trainer(
        network, hardware, settings.learning_rate, settings.l2, settings.frozen, state
    )
    del state
    schedule = [shards] * settings.augment_epochs + [None] * settings.epochs
    remaining = schedule[len(history) :]
    if history:
        log_info(
            f"{description}: resuming after epoch {len(history)} of {len(schedule)}.",
            code="training_resumed",
        )
    with hardware.configure_torch(network):
        rotate = settings.augment_mode != "shift" or shards is None
        device_pairs = _DevicePairs(pairs, trainer, rotate)
        if settings.frozen:
            device_pairs.cache_branch_outputs()
        step: Callable[[Tensor], Tensor] = device_pairs.train_batch
        if hardware.device_type == "cuda" and network.supports_cuda_graphs:
            step = CudaGraphStep(step, settings.batch_size)
        total_rows = sum(len(rows.pair if rows else pairs) for rows in remaining)
        progress = Progress(description, total_rows, "pairs")
        checkpoint_time = time.monotonic()
        for epoch, epoch_shards in enumerate(remaining, len(history) + 1):
            rng = np.random.default_rng([seed, epoch])
            torch.manual_seed(rng.integers(2**62))
            rows = _shuffle_rows(pairs, epoch_shards, network.uses_balanced_batches, rng)
            title = f"epoch {epoch}/{len(schedule)}"
            start_time = time.monotonic()
            device_rows = torch.as_tensor(rows, device=hardware.device)
            loss = _run_epoch(step, device_rows, settings.batch_size, progress, title)
            pairs_per_second = len(rows) / (time.monotonic() - start_time)
            history.append(Epoch(epoch, bool(epoch_shards), loss, pairs_per_second))
            unsaved_seconds = time.monotonic() - checkpoint_time
            if epoch < len(schedule) and is_checkpoint_due(trainer.get_state(), unsaved_seconds):
                save_checkpoint(checkpoint_directory, trainer.get_state(), history)
                checkpoint_time = time.monotonic()
            progress.log_state(f"{title}, loss {loss:.4f}", persistent=True)
    return history
