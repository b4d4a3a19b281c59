"""Compares `native` at 8da4w with torchao's simulation of the same weights, and shows where the difference comes from.

    python benchmarks/llm_simulation.py [--model MODEL] [--device DEVICE] [--tokens N]

8da4w rounds every activation to a code. A value that lies on a tie between two codes goes either way with the last bit
of the sum before it, and the flipped code moves the next layer's values enough to flip others. So torchao is also
compared with itself, with each product summed in the opposite order. It is given an f16 cache, as `native` has.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
import torch
import transformers

from seatrial.backends.base import Context
from seatrial.backends.native.backend import NativeBackend
from seatrial.backends.torch.llm import network
from seatrial.backends.torch.llm.layers import parameter, torchao_weight
from seatrial.models.model import Model, open_model
from seatrial.models.plan import BUILT_IN_TEXT
from seatrial.models.tokenizer import find_tokenizer, open_tokenizer
from seatrial.quant.int4 import quantize_activations
from seatrial.trials.llm.quality import kl_divergence

# As a share of the logits' spread: far under what one flipped code does, and far over float32's rounding.
SAME = 1e-4
# `native` may be this many times as far from torchao as torchao is from itself.
MOST_RATIO = 2.0


class HalfCache(transformers.DynamicCache):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *rest: object, **named: object) -> object:
        return super().update(keys.half().float(), values.half().float(), *rest, **named)


def native(device: str | None, model: Model, texts: list[list[int]]) -> np.ndarray:
    engine = NativeBackend(Context(device, {"tune": "off"})).engine(model, max(map(len, texts)))
    engine.load()
    rows = []
    for text in texts:
        engine.reset()
        for token in text:
            engine.feed([token])
            rows.append(engine.logits())
    engine.close()
    return np.stack(rows)


def torchao(
    model: Model, texts: list[list[int]], backwards: bool = False, quantises: bool = True, half: bool = True
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The logits, and what went into each product."""
    built, inputs = network.build(model, torch.device("cpu"), torch.float32), []

    def enter(layer: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        inputs.append(arguments[0].flatten(0, 1).numpy())
        return arguments[0].flip(-1) if backwards else arguments[0]

    for layer in built.modules():
        if isinstance(layer, torch.nn.Linear):
            # Reversing a row keeps its groups whole, and a token's scale does not depend on the order.
            codes, scales = (part.flip(-1) if backwards else part for part in (layer.weight.qdata, layer.weight.scale))
            layer.weight = parameter(torchao_weight(codes, scales, 4, quantises))
            layer.register_forward_pre_hook(enter)
    with torch.no_grad():
        # The fourth argument is the cache, whose name has changed.
        return built(torch.tensor(texts), None, None, HalfCache() if half else None).logits.flatten(
            0, 1
        ).numpy(), inputs


def compare(title: str, first: np.ndarray, second: np.ndarray) -> float:
    divergence, agreement = kl_divergence(first, second), np.mean(first.argmax(-1) == second.argmax(-1))
    print(f"  {title:<58} KL {divergence:8.2g}   top-1 {agreement:6.1%}")
    return divergence


def show_flips(first: list[np.ndarray], second: list[np.ndarray]) -> None:
    flips = [quantize_activations(a)[0] != quantize_activations(b)[0] for a, b in zip(first, second, strict=True)]
    start = next((index for index, flipped in enumerate(flips) if flipped.any()), None)
    if start is None:
        print("No code differs between the two torchao runs.")
        return
    steps = (first[start] / quantize_activations(first[start])[1])[flips[start]]
    print(
        f"The two torchao runs first differ at product {start + 1} of {len(flips)}, in {steps.size} of "
        f"{flips[start].size:,} codes, each within {np.abs(steps % 1 - 0.5).max():.1g} of a step from a tie."
    )
    marks = np.unique(np.geomspace(start + 1, len(flips), 6).round().astype(int))
    print("  Codes that differ: " + ", ".join(f"{flips[mark - 1].mean():.2%} at product {mark}" for mark in marks))


def share_same(title: str, first: np.ndarray, second: np.ndarray) -> float:
    errors = (first - second).std(axis=-1) / first.std(axis=-1)
    same = np.count_nonzero(errors < SAME)
    print(f"  {title:<18} {same} of {len(errors)} tokens, with a median error of {np.median(errors):.1g}")
    return same / len(errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", help="native's device. Default: its best.")
    parser.add_argument("--tokens", type=int, default=128)
    flags = parser.parse_args()
    model = open_model(flags.model, "8da4w").prepared(lambda text: None)
    text = open_tokenizer(find_tokenizer(None, model.path, model.name)).encode(BUILT_IN_TEXT.read_text())[
        : flags.tokens
    ]

    simulated, inputs = torchao(model, [text])
    reordered, other_inputs = torchao(model, [text], backwards=True)
    unrounded = torchao(model, [text], quantises=False)[0]
    print(f"{model.name} at 8da4w, {len(text)} tokens. KL is in nats.")
    ours = compare("torchao against native", simulated, found := native(flags.device, model, [text]))
    compare("torchao with an f32 cache against native", torchao(model, [text], half=False)[0], found)
    own = compare("torchao against itself, summed backwards", simulated, reordered)
    compare("the same two, with activations left as floats", unrounded, torchao(model, [text], True, False)[0])
    compare("torchao with float activations against int8 ones", unrounded, simulated)
    show_flips(inputs, other_inputs)

    # One token through one layer meets few enough ties that most meet none.
    shallow, singles = (
        replace(model, architecture=replace(model.architecture, layers=1)),
        [[t] for t in sorted(set(text))],
    )
    expected = torchao(shallow, singles)[0]
    print(f"Each token alone, through the first layer and the output. Logits within {SAME:g} of torchao's:")
    same = share_same("native", expected, native(flags.device, shallow, singles))
    share_same("summed backwards", expected, torchao(shallow, singles, backwards=True)[0])
    return int(ours > MOST_RATIO * own + 1e-9 or same < 0.5)


if __name__ == "__main__":
    sys.exit(main())
