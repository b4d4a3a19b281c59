"""A footprint from a model's sizes, for a runtime that lays it out as llama.cpp does by default."""

from dataclasses import dataclass
from typing import Any

from seatrial.core.errors import UsageError
from seatrial.models.config import config_number, shape_of
from seatrial.preflight.models.contents import Contents
from seatrial.preflight.models.footprint import Footprint, Pool, Working

BATCH = 512
"""The tokens of a prompt that are computed at once."""
_CONTEXT_STEP = 256
_MOST_LAYERS = 4096
_DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class _Layer:
    key_bytes: int
    value_bytes: int
    """For one token, in f16."""
    window: int | None
    perhaps_window: int | None
    """A window that the headers give without saying which layers have it."""


def _layers(config: dict[str, Any], model: str, head_dim: int, kv_heads: list[int]) -> list[_Layer]:
    def number(*names: str, default: int = 0) -> int:
        return int(config_number(config, model, *names, default=default))

    count = int(config_number(config, model, "num_hidden_layers", "n_layer", "n_layers", "num_layers"))
    if count > _MOST_LAYERS:
        raise UsageError(f"{model} has {count:,} layers, and the limit is {_MOST_LAYERS:,}.")
    kinds = config.get("layer_types") if isinstance(config.get("layer_types"), list) else None
    window = number("sliding_window") if config.get("use_sliding_window") is not False else 0
    latent, every = number("kv_lora_rank"), number("full_attention_interval") or 1
    layers = []
    for index in range(count):
        kind, heads = str(kinds[index % len(kinds)]) if kinds else "attention", kv_heads[index % len(kv_heads)]
        if heads and "attention" in kind and "linear" not in kind and (index + 1) % every == 0:
            key, value = heads * head_dim, heads * number("v_head_dim", default=head_dim)
            key, value = (latent + number("qk_rope_head_dim"), 0) if latent else (key, value)
            own, perhaps = (window * ("sliding" in kind), 0) if kinds else (0, window)
            layers.append(_Layer(2 * key, 2 * value, own or None, perhaps or None))
    return layers


def _cells(context: int, window: int | None = None) -> int:
    return -(-min(context, window + BATCH if window else context) // _CONTEXT_STEP) * _CONTEXT_STEP


def estimate(contents: Contents, model: str, backend: str | None, quant: str | None) -> Footprint:
    tensors = [tensor.as_quant(quant) for tensor in contents.tensors]
    known: dict[str, Any] = {"backend": backend, "tensors": tensors, "weight_bytes": sum(t.size_bytes for t in tensors)}
    config = contents.config
    config = config | (config["text_config"] if isinstance(config.get("text_config"), dict) else {})
    # GGUF gives some sizes for each layer.
    by_layer = {name: value for name, value in config.items() if isinstance(value, tuple) and value}
    config = config | {name: max(value) for name, value in by_layer.items()}
    try:
        shape = shape_of(config, model)
        kv_heads = list(by_layer.get("num_key_value_heads") or [1 if config.get("multi_query") else shape.kv_heads])
        layers = _layers(config, model, int(shape.head_dim), list(map(int, kv_heads)))
        trained = int(config_number(config, model, "max_position_embeddings", "n_positions", default=0)) or None
    except UsageError:
        return Footprint(**known, at=None)
    classes = config.get("architectures")
    decodes = config.get("is_causal") is not False and (not classes or any(end in str(classes) for end in _DECODERS))
    layers = layers if decodes else []

    def at(context: int) -> Working:
        cache = least = largest = 0
        for layer in layers:
            cells, width = _cells(context, layer.window), layer.key_bytes + layer.value_bytes
            cache, largest = cache + cells * width, max(largest, cells * max(layer.key_bytes, layer.value_bytes))
            least += _cells(context, layer.window or layer.perhaps_window) * width
        # In f32: the logits, or else the feed-forward layer's three results and the mask. Then the mask in f16.
        batch, mask = min(BATCH, _cells(context)), _cells(context)
        logits, hidden = shape.vocabulary * decodes, shape.hidden * shape.top
        floats = max(logits + 2 * shape.width, 3 * hidden + 4 * shape.width + mask) + mask / 2
        compute = Pool(int(4 * batch * floats), int(4 * batch * max(logits, hidden, mask)))
        return Working(Pool(cache, largest), compute, cache - least)

    remarks = []
    if any(layer.perhaps_window for layer in layers):
        remarks.append("Its headers do not say which layers have the sliding window, so each is counted in full")
    if decodes and len(layers) < config_number(config, model, "num_hidden_layers", default=0):
        remarks.append("The state of its layers without attention is not counted")
    estimates = ("kv_cache_bytes", "compute_bytes", "device_bytes", "longest_context_tokens")
    return Footprint(**known, at=at, estimates=estimates, trained_context=trained, remarks=tuple(remarks))
