"""Make a PyTorch module ready for a command: with its weights, on its device, and taking any batch."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model
from torch import nn
from torch.export.passes import move_to_device_pass

from sapper._reading import check_zip, reading
from sapper.errors import InputError, first_line, listing


def load_program(path: Path) -> Any:
    check_zip(path)
    logging.disable()  # torch logs a traceback for a damaged file
    try:
        return torch.export.load(path)
    except RuntimeError:
        raise InputError(f"it is damaged, or PyTorch {torch.__version__} does not read its format") from None
    finally:
        logging.disable(logging.NOTSET)


def readied(model: Any, weights: Path | None, device: str | None, trust_pickle: bool) -> nn.Module:
    """A module, or an exported program as one."""
    place, batch = None if device is None else _device(device), None
    if isinstance(model, torch.export.ExportedProgram):
        batch = _fixed_batch(model)
        model = (model if place is None else move_to_device_pass(model, place)).module()
    elif place is not None:
        model = model.to(place)
    if weights is not None:
        with reading(weights, "weights"):
            _load_weights(model, weights, trust_pickle)
    if batch is None:
        return model
    warnings.warn(
        f"The model was exported for batches of exactly {batch}, which is slow; export it with a dynamic batch size.",
        stacklevel=1,
    )
    return FixedBatch(model, batch)


class FixedBatch(nn.Module):
    """Calls a module on batches of one size, and fills up the last with copies of its last row."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.module, self.size = module, size

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        filled = torch.cat([rows, *[rows[-1:]] * (-len(rows) % self.size)])
        return torch.cat([self.module(part) for part in filled.split(self.size)])[: len(rows)]


def _fixed_batch(program: Any) -> int | None:
    inputs = program.graph_signature.user_inputs
    if len(inputs) != 1:
        raise InputError(
            f"the exported model takes {len(inputs)} inputs; export one that takes only the rows"
        )
    size = next(node for node in program.graph.nodes if node.name == inputs[0]).meta["val"].shape[0]
    return size if isinstance(size, int) else None


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except Exception as error:  # each backend refuses in its own way
        raise InputError(f"--device: PyTorch cannot use {name!r} here ({first_line(error)})") from None


def _load_weights(module: nn.Module, path: Path, trust_pickle: bool) -> None:
    pickled = path.suffix.lower() != ".safetensors"
    if pickled and not trust_pickle:
        raise InputError(
            "weights other than .safetensors are read as a pickle; pass --trust-pickle if you trust the file, "
            "or save them with safetensors.torch.save_model"
        )
    state = torch.load(path, map_location="cpu", weights_only=True) if pickled else None
    try:
        missing, spare = module.load_state_dict(state, False) if pickled else load_model(module, path, False)
    except RuntimeError as error:
        _, mismatch, details = str(error).partition("size mismatch")
        if not mismatch:
            raise
        raise InputError(mismatch + details.splitlines()[0]) from None
    faults = {"it lacks": missing, "the module has no place for": spare}
    if told := [f"{fault} {listing(sorted(keys), 3)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"it does not fit this {type(module).__name__}: {', and '.join(told)}")
