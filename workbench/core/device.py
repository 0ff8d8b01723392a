"""Where the arithmetic runs, and in what precision."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_choice

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Device = str | torch.device | None
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_allocator_lock = threading.Lock()


def resolve_device(device: Device = None) -> torch.device:
    """The named device, or the best one present: CUDA, then MPS, then the CPU."""
    cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": cuda_count, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if device is None or device == "auto":
        device = present[0]
    kind, _, number = str(device).partition(":")
    if kind not in present or (number and not (number.isdigit() and int(number) < counts[kind])):
        found = ", ".join(f"{counts[name]} {name}" for name in present)
        raise WorkbenchError(f"Device {str(device)!r} is not available; this machine has {found}. Leave device= out.")
    if kind == "cuda" and not number:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device(device)


def resolve_precision(device: torch.device, precision: str = "auto") -> str:
    """Reduced precision only where the hardware has instructions for it; emulating it is slower than float32."""
    validate_choice("precision", precision, ["auto", *PRECISIONS])
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    return "bfloat16" if device.type == "cpu" and _cpu_has_bfloat16() else "float32"


@cache
def _cpu_has_bfloat16() -> bool:
    # The last test is false where ONEDNN_MAX_CPU_ISA forbids the instructions.
    return bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@contextmanager
def translate_memory_errors(advice: str) -> Iterator[None]:
    """Turn running out of memory into an error that names the setting to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an exception class for it; the CPU and MPS allocators say so in their message.
        phrases = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in phrases):
            raise WorkbenchError(f"The device ran out of memory. {advice}") from error
        raise


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    return nullcontext() if precision == "float32" else torch.autocast(device.type, PRECISIONS[precision])


@contextmanager
def configure_backend(device: torch.device, precision: str, *, autotune: bool = False) -> Iterator[None]:
    """Process-wide settings for the length of one job, put back afterwards."""
    if device.type == "cuda":
        # CUDA's default for float32 convolutions keeps only ten bits.
        cudnn: Any = torch.backends.cudnn
        previous = cudnn.conv.fp32_precision, cudnn.benchmark
        cudnn.conv.fp32_precision = "ieee" if precision == "float32" else "tf32"
        cudnn.benchmark = cudnn.benchmark or autotune
        try:
            yield
        finally:
            cudnn.conv.fp32_precision, cudnn.benchmark = previous
    else:
        with _reuse_freed_memory():
            yield


@contextmanager
def _reuse_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and faulting the next one in can cost more than the layer."""
    if platform.libc_ver()[0] != "glibc" or not _allocator_lock.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:
        libc.mallopt(mmap_max, 65536)
        libc.mallopt(mmap_threshold, 32 << 20)  # the mmap and trim thresholds that glibc's own adaptation ends at
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)
        _allocator_lock.release()


def has_fused_kernels(tensor: torch.Tensor) -> bool:
    """Whether oneDNN's kernels, which fold the activation in and have no gradient, can run on this tensor."""
    if tensor.device.type != "cpu" or torch.is_grad_enabled() or not _X86 or not torch.backends.mkldnn.is_available():
        return False
    return tensor.dtype == torch.float32 or (tensor.dtype == torch.bfloat16 and _cpu_has_bfloat16())


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``F.linear``, through oneDNN where it can: the default BLAS runs at under half the speed on AMD processors."""
    if has_fused_kernels(inputs) and inputs.numel() > 1 << 14:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)
