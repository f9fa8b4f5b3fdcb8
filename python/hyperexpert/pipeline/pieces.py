"""A finished piece of work in a file, which is used again only if it is whole."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..calibration.writing import Tensors
from ..runtime.hyper_expert import save_tensors

Noted = tuple[Tensors, str]  # With a text that goes in the file's metadata.


def _checksum(tensors: Tensors, note: str) -> str:
    total = zlib.crc32(note.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(
                tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, total
            )
    return str(total)


def save_piece(path: Path, tensors: Tensors, note: str = "") -> None:
    save_tensors(path, tensors, {"format": "pt", "note": note, "crc32": _checksum(tensors, note)})


def load_piece(path: Path) -> Noted | None:
    """The tensors map the file. None if it is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError):
        return None
    note = metadata.get("note", "")
    # Releases before 0.3 wrote no checksum.
    is_whole = "crc32" not in metadata or metadata["crc32"] == _checksum(tensors, note)
    return (tensors, note) if is_whole else None
