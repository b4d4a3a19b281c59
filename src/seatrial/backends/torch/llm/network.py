"""Builds transformers' own model, and fills it with Seatrial's weights one tensor at a time."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from seatrial.backends.grouped_codes import codes_of
from seatrial.backends.torch.llm.layers import CodedEmbedding, Int4Linear, parameter, tensor_of, torchao_weight
from seatrial.models.architecture import EMBEDDING, FAMILIES, OUTPUT, Architecture
from seatrial.models.model import Model
from seatrial.quant.tensor import Quantized


def network_type(architecture: Architecture) -> Any:
    """The first use of the name imports its module, which takes seconds."""
    return getattr(transformers, FAMILIES[architecture.family])


def has_int4_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    # int4mm.cu takes bf16 alone, from sm_80 on. Its ROCm port is for CDNA, which cannot be told from here.
    if device.type != "cuda":
        return True
    return dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def build(model: Model, device: torch.device, dtype: torch.dtype) -> Any:
    architecture, kind = model.architecture, network_type(model.architecture)
    keys = {key: value for key, value in architecture.config().items() if key != "model_type"}
    # transformers adds to the dictionary that it is given.
    keys["rope_scaling"] = architecture.rope_scaling and dict(architecture.rope_scaling)
    config = kind.config_class(**keys, bos_token_id=None, eos_token_id=None, attn_implementation="sdpa")
    with torch.device("meta"):
        network = kind(config)
    rotary = type(network.model.rotary_emb)(config)
    if architecture.rope_divisors:
        rotary.inv_freq.copy_(torch.from_numpy(architecture.frequencies()))
    network.model.rotary_emb = rotary.to(device)

    for name in model.shapes:
        for role, value in _placed(model, name, device, dtype).items():
            owner, _, attribute = role.rpartition(".")
            if isinstance(value, nn.Module):
                network.set_submodule(owner, value)
            else:
                setattr(network.get_submodule(owner), attribute, parameter(value))
    return network.eval()


def _placed(model: Model, name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor | nn.Module]:
    """A tensor or a whole module for each place that a weight has: a tied embedding has two."""
    weight = model.weight(name)
    roles = [name, OUTPUT] if name == EMBEDDING and model.architecture.tied else [name]
    if not isinstance(weight, Quantized):
        return dict.fromkeys(roles, tensor_of(weight).to(device, dtype))
    codes, placed = codes_of(weight), {}
    packs = weight.format == "q4_0" and has_int4_kernel(device, dtype)
    if name == EMBEDDING or not packs:
        values, scales = tensor_of(codes.values).to(device), tensor_of(codes.scales).to(device, dtype)
    for role in roles:
        if role == EMBEDDING:
            placed[role] = CodedEmbedding(values, scales)
        elif packs:
            placed[role] = Int4Linear(codes, device, dtype)
        else:
            placed[role] = torchao_weight(values, scales, codes.bits, weight.format == "8da4w")
    return placed
