"""Compares results with their reference, element by element."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seatrial.core.dtypes import LARGEST, NUMPY, SMALLEST_NORMAL, bits_of, dtype_name
from seatrial.core.units import plural
from seatrial.ops.base import Expected, Result
from seatrial.ops.sampling import take64
from seatrial.trials import locate

_EXPONENT_BITS = {"f32": 0x7F80_0000, "f16": 0x7C00, "bf16": 0x7F80}
_SCANNED_AT_ONCE = 1 << 24


@dataclass
class Verdict:
    fault: str | None = None
    """The kind of fault, by which failures are grouped. None is a pass."""
    message: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


def malformed(results: tuple[Result, ...], outputs: tuple[np.ndarray, ...]) -> Verdict | None:
    if len(outputs) != len(results):
        return Verdict("shape", f"It returned {plural(len(outputs), 'result')}, and the op has {len(results)}.")
    for result, output in zip(results, outputs, strict=True):
        if output.shape != result.shape:
            return Verdict("shape", f"Its result has shape {list(output.shape)}, not {list(result.shape)}.")
        if output.dtype != NUMPY[result.dtype] and not (result.dtype == "i32" and output.dtype.kind in "iu"):
            return Verdict("dtype", f"Its result is {dtype_name(output.dtype)}, not {result.dtype}.")
    return None


def excess(got: np.ndarray, expected: Expected, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Each element's error over its bound, and which elements the bound says anything about."""
    value, bound = expected.value, expected.bound
    error = np.abs(got - value)
    ratio = np.where(error == 0, 0.0, error / bound)
    checked = np.isfinite(bound) | ~np.isfinite(value)
    if not np.isfinite(error).all():
        ratio[~np.isfinite(got)] = np.inf
        same = (got == value) | (np.isnan(got) & np.isnan(value))
        # In a sum, infinity becomes NaN or not by the order of its terms. A bound of zero marks a plain copy.
        spread = ~np.isfinite(value) & ~np.isfinite(got) & (got != -value) & (bound != 0)
        overflows = np.isinf(got) & (np.sign(got) * value + bound > LARGEST.get(dtype, math.inf))
        ratio[~np.isfinite(value)] = np.inf
        ratio[same | spread | overflows] = 0.0
        if expected.nan_allowed is not None:
            ratio[expected.nan_allowed & np.isnan(got)] = 0.0
    ratio[~checked] = 0.0
    return ratio, checked


def judge(
    results: tuple[Result, ...], outputs: tuple[np.ndarray, ...], expectations: tuple[Expected | None, ...]
) -> Verdict:
    verdict = Verdict()
    checked_count = wrong_count = 0
    telling = []
    worst = squared_error = squared_value = 0.0
    for result, output, expected in zip(results, outputs, expectations, strict=True):
        if expected is None:
            continue
        got = take64(output, expected.picks)
        ratio, checked = excess(got, expected, result.dtype)
        wrong = ratio > 1
        telling.append(_tells_from_zero(expected, checked, result.dtype))
        finite = np.isfinite(got) & np.isfinite(expected.value) & checked
        checked_count += int(checked.sum())
        wrong_count += int(wrong.sum())
        worst = max(worst, float(ratio.max()))
        squared_error += float(np.square(got - expected.value).sum(where=finite))
        squared_value += float(np.square(expected.value).sum(where=finite))
        if verdict.fault is None and wrong.any():
            verdict = _describe(result, got, expected, ratio)
        elif verdict.fault is None and got.size < output.size and _all_ordinary(expected, result):
            verdict = _scan_unsampled(result, output) or verdict

    if False in telling and True not in telling and not verdict.fault:
        checked_count = 0
    verdict.metrics |= {
        "error_over_bound": min(worst, 1e30),
        "checked_elements": checked_count,
        "total_elements": sum(output.size for output in outputs),
        "wrong_elements": wrong_count or verdict.metrics.get("wrong_elements", 0),
    }
    if squared_value > 0:
        verdict.metrics["nmse"] = nmse = squared_error / squared_value
        verdict.metrics["measured_bits"] = -math.log2(nmse) / 2 if nmse else math.inf
    return verdict


def _tells_from_zero(expected: Expected, checked: np.ndarray, dtype: str) -> bool | None:
    """Whether most of the larger elements would fail as zeros. None where zero is, or is close to, the right answer."""
    usable = checked & np.isfinite(expected.value)
    magnitude, bound = np.abs(expected.value[usable]), expected.bound[usable]
    if not magnitude.size or magnitude.max() < max(SMALLEST_NORMAL.get(dtype, 0) / 16, 1e-12):
        return None
    larger = magnitude >= min(magnitude.mean(), magnitude.max())
    return bool((magnitude > bound)[larger].mean() >= 0.5)


def _describe(result: Result, got: np.ndarray, expected: Expected, ratio: np.ndarray) -> Verdict:
    wrong = ratio > 1
    coordinates = locate.coordinates(result, expected.picks)
    at = np.unravel_index(int(ratio.argmax()), ratio.shape)
    index = [int(axis[i]) for axis, i in zip(coordinates, at, strict=True)]
    fault, where = locate.pattern(result, coordinates, wrong)
    example = f"{result.name}{index} is {got[at]:.6g}, not {expected.value[at]:.6g}"
    if not np.isfinite(got[at]):
        fault = "not finite"
    elif not np.isfinite(expected.value[at]):
        fault = "lost NaN or infinity"
    elif expected.bound[at]:
        example += f" ({ratio[at]:.3g} times its bound)"
    count = int(wrong.sum())
    message = f"{count:,} of {plural(wrong.size, 'element')} {'is' if count == 1 else 'are'} wrong, {where}: {example}."
    picture = locate.error_map(result, ratio, ~np.isfinite(got))
    return Verdict(fault, message, details={"where": where, "worst_element": index, "error_map": picture})


def _all_ordinary(expected: Expected, result: Result) -> bool:
    """Whether the sample gives reason to expect every element to be finite."""
    may_be_nan = expected.nan_allowed is not None and expected.nan_allowed.any()
    reach = np.abs(expected.value) + expected.bound
    return not may_be_nan and bool((reach < LARGEST.get(result.dtype, math.inf) / 4).all())


def _scan_unsampled(result: Result, output: np.ndarray) -> Verdict | None:
    """Elements outside the sample must at least be finite, which also shows any that were never written."""
    flat, count, first = output.reshape(-1), 0, 0
    for start in range(0, flat.size, _SCANNED_AT_ONCE):
        part = flat[start : start + _SCANNED_AT_ONCE]
        if exponent := _EXPONENT_BITS.get(dtype_name(part.dtype)):
            bad = bits_of(part) & exponent == exponent
        else:
            bad = ~np.isfinite(part)
        if bad.any():
            first = first if count else start + int(bad.argmax())
            count += int(bad.sum())
    if not count:
        return None
    index = [int(i) for i in np.unravel_index(first, output.shape)]
    verb = "is" if count == 1 else "are"
    message = f"{plural(count, 'element')} outside the sample {verb} not finite, the first being {result.name}{index}."
    return Verdict("not finite", message, {"wrong_elements": count})
