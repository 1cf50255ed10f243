"""Selection of the device, the precision and the kernel engine, and out-of-memory errors."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from subprocess import CalledProcessError
from typing import Any, Self

import torch

from epitool.errors import UserError, require
from epitool.models.neural.kernels.dense import FusedDense
from epitool.models.neural.layers import ConvReluMaxPool, Logit, WideDense
from epitool.models.neural.networks import Network
from epitool.models.neural.optimizer import Adam
from epitool.runtime import parallel
from epitool.runtime.progress import log_info
from epitool.settings import check_device

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ENGINE_REQUIREMENTS = {
    "numba": "the CPU, in fp32 or bf16",
    "triton": "a CUDA device of compute capability 8.0 or higher, Triton and a C compiler",
}
# Layers that the kernels replace, or whose cost is negligible.
_SINGLE_THREAD_LAYERS = (ConvReluMaxPool, WideDense, torch.nn.BatchNorm1d, Logit)
_HOST_FAILURE_PATTERN = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory")
# Only the caching allocator raises torch.OutOfMemoryError. The CUDA runtime, Triton, MPS, cuBLAS
# and cuDNN are identified by their messages.
_DEVICE_FAILURE_PATTERN = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED")
_SIZE_ADVICE = "Reduce `batch_size`, `kernels` or `dense`, or increase `pool`. "


def _get_device_type(device: str) -> str:
    return device.partition(":")[0]


def _resolve_device(device: str) -> str:
    """Replace "auto" with the fastest device type, and check that `device` exists."""
    check_device(device)
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if device == "auto":
        return next(name for name, is_available in available.items() if is_available)
    device_type, _, index = device.partition(":")
    require(
        available[device_type],
        f'PyTorch finds no device for `device="{device}"`. Use `device="cpu"`.',
        code="device_unavailable",
    )
    if index:
        device_count = torch.cuda.device_count()
        require(
            int(index) < device_count,
            f'`device="{device}"` is out of range: the highest CUDA device index is '
            f"{device_count - 1}. Use a lower index, or check CUDA_VISIBLE_DEVICES.",
            code="device_unavailable",
        )
    return device


def _select_device(device: str) -> AbstractContextManager[object]:
    """Make `device` current: Triton, streams and CUDA graphs use the current device."""
    return torch.cuda.device(device) if device.startswith("cuda:") else nullcontext()


@contextmanager
def _override_backend_flags() -> Iterator[None]:
    """Select deterministic cuDNN and IEEE fp32, and restore the caller's flags on exit.

    `cudnn.flags` is unusable: it reads `allow_tf32`, which raises once the caller has set an
    operator's `fp32_precision`.
    """
    backends: Any = torch.backends  # the per-operator flags have no type annotations
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    with ExitStack() as stack:

        def override_flag(owner: object, name: str, value: object) -> None:
            if (previous := getattr(owner, name)) != value:
                setattr(owner, name, value)
                stack.callback(setattr, owner, name, previous)

        override_flag(cudnn, "enabled", True)
        override_flag(cudnn, "benchmark", False)
        override_flag(cudnn, "deterministic", True)
        # Parents come first, so a flag that inherits its value is never written, and keeps
        # inheriting afterwards.
        for owner in (
            *(backends, cudnn, mkldnn),
            *(cudnn.conv, cudnn.rnn, backends.cuda.matmul),
            *(mkldnn.conv, mkldnn.rnn, mkldnn.matmul),
        ):
            override_flag(owner, "fp32_precision", "ieee")
        yield


def _get_native_precision(device: str) -> str:
    if _get_device_type(device) == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device == "cpu":
        from epitool.runtime.simd import has_cpu_feature

        if has_cpu_feature("avx512bf16") or has_cpu_feature("amx-bf16"):
            return "bf16"
    return "fp32"


def _select_engine(device: str, precision: str) -> str:
    if device == "cpu" and precision != "fp16":
        return "numba"
    if _get_device_type(device) == "cuda" and _can_use_triton(device):
        return "triton"
    return "plain"


@cache
def _can_use_triton(device: str) -> bool:
    """Check for an Ampere or newer GPU, Triton, and a C compiler with Python's headers."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        log_info(
            f"Triton is unavailable ({error}), so networks use plain PyTorch, which is slower.",
            code="triton_unavailable",
        )
        return False
    return True


def _is_fully_fused(network: Network) -> bool:
    """Check that the Numba kernels leave too little work for PyTorch to need a thread pool."""
    return all(
        isinstance(layer, _SINGLE_THREAD_LAYERS)
        for layer in network.modules()
        if list(layer.parameters(recurse=False))
    )


@dataclass(frozen=True)
class Hardware:
    device: str  # a device type, or "cuda:N"
    precision: str
    engine: str

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto", engine: str = "auto") -> Self:
        """Resolve each "auto" to the fastest option, and validate the other values."""
        device = _resolve_device(device)
        with _select_device(device):
            if precision == "auto":
                precision = _get_native_precision(device)
            if engine == "auto":
                engine = _select_engine(device, precision)
            elif engine != "plain":
                require(
                    engine == _select_engine(device, precision),
                    f'`engine="{engine}"` needs {_ENGINE_REQUIREMENTS[engine]}, but the device is '
                    f"{device!r} and the precision is {precision!r}. Omit `engine`.",
                    code="engine_unavailable",
                )
        return cls(device, precision, engine)

    @property
    def device_type(self) -> str:
        return _get_device_type(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> Any:
        is_mixed = self.precision != "fp32"
        return torch.autocast(self.device_type, self.dtype if is_mixed else None, enabled=is_mixed)

    def _import_kernels(self) -> tuple[Callable[..., torch.Tensor], type[FusedDense]]:
        if self.engine == "triton":
            from epitool.models.neural.kernels import dense_triton, scan_triton

            return scan_triton.TritonScan.apply, dense_triton.TritonDense
        from epitool.models.neural.kernels import dense_avx2, dense_avx512, dense_numba, scan_numba

        if dense_avx512.is_supported(self.dtype):
            return scan_numba.NumbaScan.apply, dense_avx512.Avx512Dense
        if dense_avx2.is_supported(self.dtype):
            return scan_numba.NumbaScan.apply, dense_avx2.Avx2Dense
        return scan_numba.NumbaScan.apply, dense_numba.BandedDense

    def install_kernels(self, network: Network, optimizer: Adam | None = None) -> None:
        """Make the layers use this engine's kernels. Their weights must already be loaded."""
        if self.engine == "plain":
            return
        scan, dense_class = self._import_kernels()
        for layer in network.modules():
            if isinstance(layer, ConvReluMaxPool):
                layer.engine = lambda *arguments: scan(*arguments, self.dtype)
            # Under fp16 the gradient scaler must check every gradient before any weight is updated.
            elif isinstance(layer, WideDense) and self.precision != "fp16":
                layer.engine = fused = dense_class(layer.weight, self.dtype)
                if optimizer:
                    fused.attach_optimizer(optimizer)

    @contextmanager
    def configure_torch(self, network: Network) -> Iterator[None]:
        """Set PyTorch's thread count, current device and backend flags for `network`."""
        previous_thread_count = torch.get_num_threads()
        is_single_threaded = self.engine == "numba" and _is_fully_fused(network)
        torch.set_num_threads(1 if is_single_threaded else parallel.get_thread_count())
        try:
            with _select_device(self.device), _override_backend_flags():
                yield
        finally:
            torch.set_num_threads(previous_thread_count)


@contextmanager
def translate_memory_errors(*, training: bool = False) -> Iterator[None]:
    """Convert PyTorch's allocation failures to UserError, with size advice if `training`."""
    size_advice = _SIZE_ADVICE if training else ""
    host_message = (
        f"PyTorch is out of CPU memory. {size_advice}"
        "Stop other processes, or request more memory for the job."
    )
    try:
        yield
    except OSError as error:  # from mmap
        if error.errno == errno.ENOMEM:
            raise UserError(host_message, code="out_of_memory") from error
        raise
    except RuntimeError as error:
        if _HOST_FAILURE_PATTERN.search(str(error)):
            raise UserError(host_message, code="out_of_memory") from error
        if isinstance(error, torch.OutOfMemoryError) or _DEVICE_FAILURE_PATTERN.search(str(error)):
            raise UserError(
                f"PyTorch is out of GPU memory. {size_advice}"
                'Stop other processes on the GPU, or use `device="cuda:N"` or `device="cpu"`.',
                code="out_of_memory",
            ) from error
        raise
