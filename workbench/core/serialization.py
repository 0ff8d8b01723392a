"""Named tensors with a JSON header and a checksum, as safetensors. Nothing here unpickles."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.core.files import compute_checksum, decode_header, encode_header, make_read_error, verify_checksum


def _iter_checksum_chunks(header_text: str, tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    yield header_text.encode()
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        if tensor.numel():
            yield tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def pack_tensors(kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a safetensors file."""
    dense = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header_text = encode_header(kind, header)
    checksum = compute_checksum(_iter_checksum_chunks(header_text, dense))
    return safetensors.torch.save(dense, metadata={"workbench": header_text, "checksum": checksum})


def read_tensors(path: Path, kind: str | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors of a file written by ``pack_tensors``."""
    try:
        path.open("rb").close()  # safetensors reports every failure to open as "No such file"
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            header = decode_header(metadata.get("workbench", ""), path, kind)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise make_read_error(path, error) from error
    checksum = compute_checksum(_iter_checksum_chunks(metadata["workbench"], tensors))
    verify_checksum(path, header, metadata.get("checksum"), checksum)
    return header, tensors
