"""Writes a model as a folder that mlx-lm loads, a few tensors at a time."""

import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from seatrial.backends.grouped_codes import BITS, codes_of
from seatrial.core.dtypes import NUMPY, bits_of
from seatrial.models.cache import Progress, cached
from seatrial.models.checkpoints import Weight, files_identity
from seatrial.models.model import GROUP_SIZE, Model
from seatrial.quant import int4
from seatrial.quant.tensor import Quantized

_VERSION = 1
_SHARD_BYTES = 256 << 20
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


def mlx_folder(model: Model, dtype: str, progress: Progress) -> Path:
    beside = [model.path / name for name in _TOKENIZER_FILES] if model.path and model.kind != "gguf" else []
    extras = set(filter(Path.is_file, beside))

    def make(folder: Path) -> None:
        shard: dict[str, Any] = {}
        for done, name in enumerate(model.shapes, 1):
            progress(f"converting for MLX: tensor {done} of {len(model.shapes)}")
            shard |= _arrays(name, model.weight(name), dtype)
            if done == len(model.shapes) or sum(array.nbytes for array in shard.values()) >= _SHARD_BYTES:
                with (folder / f"model-{done:05}.safetensors").open("wb") as file:
                    mx.save_safetensors(file, shard, metadata={"format": "mlx"})
                shard.clear()
                mx.clear_cache()
        (folder / "config.json").write_text(json.dumps(_config(model), indent=2))
        for path in extras:
            shutil.copyfile(path, folder / path.name)

    return cached("mlx", (_VERSION, model.fingerprint, dtype, files_identity(extras)), make, progress)


def _config(model: Model) -> dict[str, Any]:
    quantised = {name: BITS[model.format(name)] for name in model.shapes if model.format(name) in BITS}
    if not quantised:
        return model.architecture.config()
    usual = next(BITS[format] for format in model.formats if format in BITS)
    others = {name.removesuffix(".weight"): _affine(bits) for name, bits in quantised.items() if bits != usual}
    return model.architecture.config() | {"quantization": _affine(usual) | others}


def _affine(bits: int) -> dict[str, Any]:
    return {"group_size": GROUP_SIZE, "bits": bits, "mode": "affine"}


def _floats(values: np.ndarray, dtype: str) -> Any:
    return mx.array(bits_of(values.astype(NUMPY[dtype], copy=False))).view(getattr(mx, NUMPY[dtype].name))


def _arrays(name: str, weight: Weight, dtype: str) -> dict[str, Any]:
    """MLX's weight is `scale * code + bias` with codes from 0, so a bias of -8 or -128 scales gives the same values."""
    if not isinstance(weight, Quantized):
        return {name: _floats(weight, dtype)}
    codes, stem = codes_of(weight), name.removesuffix("weight")
    packed = int4.pack(codes.unsigned()) if codes.bits == 4 else codes.unsigned()
    return {
        name: mx.array(packed.view(np.uint32)),
        f"{stem}scales": _floats(codes.scales, dtype),
        f"{stem}biases": _floats(codes.scales * -(1 << (codes.bits - 1)), dtype),
    }
