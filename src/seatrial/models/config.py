"""Reads a decoder's shape from a built-in name, a Hugging Face name or folder, or a GGUF file. No weight is loaded."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.core.errors import UsageError, unknown_name
from seatrial.core.text import read_small_text

_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
# GGUF's metadata keys, after the architecture's prefix, by their names in config.json.
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}


@dataclass(frozen=True)
class ModelShape:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    norm: str
    eps: float
    activation: str
    rope_theta: float | None
    experts: int
    top: int
    dtype: str


def built_in_shapes() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())


def load_shape(model: str) -> ModelShape:
    path, built_in = Path(model).expanduser(), built_in_shapes()
    if model in built_in:
        return _from_config(built_in[model], model)
    if path.suffix == ".pte":
        raise UsageError(f"a .pte file does not say its model's shape. Give the model that {model} was exported from.")
    if path.suffix == ".gguf" and path.is_file():
        return _from_config(_gguf_config(path), model)
    if not path.exists():
        if path.suffix in (".gguf", ".json") or model.startswith((".", "/", "~")):
            raise UsageError(f"the model {model} does not exist.")
        if not _HUB_NAME.fullmatch(model):
            raise UsageError(f"{unknown_name('model', model, built_in)} Or give OWNER/NAME, a folder or a .gguf file.")
        path = _download_config(model)
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(read_small_text(path, "model config"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"the model config {path} is not JSON: {error}.") from error
    if not isinstance(config, dict):
        raise UsageError(f"the model config {path} is not a JSON object.")
    return _from_config(config, model)


def _download_config(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on huggingface.co, and run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(f"{name} is neither a folder here nor a model on Hugging Face that you can see.") from error
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot get the config of {name} from Hugging Face: {reason}") from error


def _gguf_config(path: Path) -> dict[str, Any]:
    from gguf import GGUFReader

    try:
        fields = GGUFReader(path).fields
        architecture = fields["general.architecture"].contents()
        config = {
            name: fields[key].contents()
            for name, suffix in _GGUF_KEYS.items()
            if (key := f"{architecture}.{suffix}") in fields
        }
        if "tokenizer.ggml.tokens" in fields:
            config.setdefault("vocab_size", len(fields["tokenizer.ggml.tokens"].data))
    except (ValueError, KeyError, IndexError, OSError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole GGUF file: {error}.") from error
    return {"torch_dtype": "float16", **({"rope_theta": 10_000.0} if "rms_norm_eps" in config else {})} | config


def _from_config(config: dict[str, Any], model: str) -> ModelShape:
    # Models that also see or hear keep their decoder's shape one level down.
    config = config | (config["text_config"] if isinstance(config.get("text_config"), dict) else {})
    config |= config["rope_parameters"] if isinstance(config.get("rope_parameters"), dict) else {}

    def number(*names: str, default: float | None = None) -> Any:
        name = next((name for name in names if config.get(name)), None)
        if name is None and default is None:
            raise UsageError(f"the config of {model} has no {names[0]}, so it is no transformer that Seatrial knows.")
        try:
            value = float(config[name]) if name else default
        except (TypeError, ValueError):
            value = None
        if value is None or not 0 <= value < 2**40:
            raise UsageError(f"{name} in the config of {model} must be a positive number, not {config[name or '']!r}.")
        return int(value) if value == int(value) else float(f"{value:.6g}")

    width, heads = number("hidden_size", "n_embd", "d_model", "dim"), number("num_attention_heads", "n_head", "n_heads")
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    feed_forward = number("intermediate_size", "n_inner", "hidden_dim", default=4 * width)
    activation = str(config.get("hidden_act") or config.get("hidden_activation") or config.get("activation_function"))
    rms = "rms_norm_eps" in config
    return ModelShape(
        width=width,
        hidden=number("moe_intermediate_size", default=feed_forward) if experts else feed_forward,
        heads=heads,
        kv_heads=number("num_key_value_heads", default=heads),
        head_dim=number("head_dim", default=width // max(heads, 1)),
        vocabulary=number("vocab_size"),
        norm="rms_norm" if rms else "layer_norm",
        eps=number("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", default=1e-5),
        activation=activation if "gelu" in activation else "swiglu" if rms else "gelu",
        rope_theta=number("rope_theta", default=0) or None,
        experts=experts,
        top=number("num_experts_per_tok", default=1),
        dtype=_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "f32"),
    )
