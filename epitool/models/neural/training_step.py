"""One optimization step, on any device and without host synchronization."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from epitool.models.neural.hardware import Hardware
from epitool.models.neural.layers import ConvReluMaxPool, WideDense
from epitool.models.neural.networks import Network
from epitool.models.neural.optimizer import STATE_KEYS, Adam

_WARMUP_STEPS = 2  # eager steps before capture, which compile the kernels and create Adam's state


class CudaGraphStep:
    """Replays `step` as a CUDA graph for batches of `batch_size` rows, and runs others eagerly.

    A fused step is so short that launching its kernels would take longer than running them.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], batch_size: int) -> None:
        self._step = step
        self._batch_size = batch_size
        self._stream = torch.cuda.Stream()
        self._batch = self._loss = torch.empty(0)
        self._graph = torch.cuda.CUDAGraph()
        self._call_count = 0

    def _run_eagerly(self, batch: Tensor) -> Tensor:
        """Run on the capture stream, because autograd synchronizes with earlier steps' streams."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture_graph(self) -> None:
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._loss = self._step(self._batch)

    def __call__(self, batch: Tensor) -> Tensor:
        """Return the loss, in a tensor that the next call may overwrite."""
        if len(batch) != self._batch_size:
            return self._run_eagerly(batch)
        if batch.shape != self._batch.shape:
            self._batch = torch.empty_like(batch)
            self._graph = torch.cuda.CUDAGraph()
            self._call_count = 0
        self._call_count += 1
        if self._call_count <= _WARMUP_STEPS:
            return self._run_eagerly(batch)
        if self._call_count == _WARMUP_STEPS + 1:
            self._capture_graph()
        self._batch.copy_(batch)
        self._graph.replay()
        return self._loss


def _group_by_weight_decay(network: Network, dense_l2: float) -> list[tuple[float, list[Tensor]]]:
    """Return each weight decay with the trainable parameters that it applies to."""
    penalties = {
        id(layer.weight): dense_l2 if isinstance(layer, WideDense) else network.convolution_l2
        for layer in network.modules()
        if isinstance(layer, WideDense | ConvReluMaxPool)
    }
    groups: dict[float, list[Tensor]] = {}
    for parameter in network.parameters():
        if parameter.requires_grad:
            # The L2 penalty is a term of the loss, so its gradient is 2 * coefficient * weight.
            groups.setdefault(2 * penalties.get(id(parameter), 0.0), []).append(parameter)
    return list(groups.items())


class Trainer:
    """A network and its optimizer. Pass the result of `get_state` as `state` to resume."""

    def __init__(
        self,
        network: Network,
        hardware: Hardware,
        learning_rate: float,
        l2: float,
        frozen: bool = False,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.network = network.to(hardware.device).train()
        self.hardware = hardware
        if frozen:
            network.freeze_branches()
        self.optimizer = Adam(_group_by_weight_decay(network, l2), learning_rate)
        loss_scale = float(state["scale"]) if state and "scale" in state else 2.0**16
        is_fp16 = hardware.precision == "fp16"
        self.scaler = torch.amp.GradScaler(hardware.device_type, loss_scale, enabled=is_fp16)
        if state:
            self._restore_state(state)
        hardware.install_kernels(network, self.optimizer)

    def _restore_state(self, state: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict({name: state[name] for name in self.network.state_dict()})
        for name, parameter in self.network.named_parameters():
            for key in STATE_KEYS:
                if (stored_key := f"adam.{name}.{key}") in state:
                    self.optimizer.state[parameter][key] = state[stored_key].to(parameter)

    def get_state(self) -> dict[str, Tensor]:
        """Return the weights, the Adam state and the fp16 loss scale, without copying them."""
        state = dict(self.network.state_dict())
        for name, parameter in self.network.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                state[f"adam.{name}.{key}"] = value
        if self.scaler.is_enabled():
            state["scale"] = torch.tensor(self.scaler.get_scale())
        return state

    def step(
        self,
        enhancer: Tensor,
        promoter: Tensor,
        label: Tensor,
        bounds: Tensor | None = None,
        is_encoded: bool = False,
    ) -> Tensor:
        """Train on a batch of DNA codes, or of branch outputs if `is_encoded`. Return the loss."""
        self.optimizer.zero_grad()
        with self.hardware.autocast():
            if not is_encoded:
                enhancer = self.network.get_branch(0)(enhancer)
                promoter = self.network.get_branch(1)(promoter)
            loss = self.network.compute_loss(enhancer, promoter, label, bounds)
        self.scaler.scale(loss).backward()
        self.scaler.step(cast(torch.optim.Optimizer, self.optimizer))
        self.scaler.update()
        return loss.detach()
