"""Holds a model's footprint to a profile: one Record for each question."""

from bisect import bisect_left
from collections.abc import Iterator

from seatrial.core.profile import Profile
from seatrial.core.record import Record, Status
from seatrial.core.units import size
from seatrial.preflight.models.footprint import Footprint, Working
from seatrial.preflight.verdict import Verdict

LONGEST_CONTEXT = 1 << 30
_NO_GPU_HERE_HAS = ("f64", "f8_e4m3", "f8_e5m2", "f8_e8m0", "c64")


def judge_model(footprint: Footprint, profile: Profile, context: int) -> Iterator[tuple[str, Record]]:
    working = footprint.at(context) if footprint.at else None
    at = "" if footprint.fixed_context == 0 else f":context={context}"
    yield "largest_tensor", _largest_tensor(footprint, profile)
    if working:
        if footprint.fixed_context is None:
            yield f"kv_cache{at}", _largest_buffer("the cache", working.cache.largest_bytes, footprint, profile)
        yield f"compute{at}", _largest_buffer("computing", working.compute.largest_bytes, footprint, profile)
    yield f"working_set{at}", _working_set(footprint, working, profile, context)
    yield "dtypes", _dtypes(footprint, profile)
    if "neural_engine_channels" in profile.limits:
        yield f"neural_engine{at}", _neural_engine(footprint, profile, context)


def buffer_limit(profile: Profile) -> int | None:
    return min(filter(None, map(profile.limits.get, ("buffer_bytes", "binding_bytes"))), default=None)


def _against(required: int, limit: int | None) -> Verdict:
    return Verdict({"required_bytes": required} | ({"limit_bytes": limit} if limit else {}))


def _largest_tensor(footprint: Footprint, profile: Profile) -> Record:
    tensor, limit = max(footprint.tensors, key=lambda tensor: tensor.size_bytes, default=None), buffer_limit(profile)
    listed = sum(tensor.size_bytes for tensor in footprint.tensors)
    unlisted = footprint.weight_bytes - listed if footprint.fixed_context is not None else 0
    verdict = _against(tensor.size_bytes if tensor else 0, limit)
    text = f"The largest weight, {tensor}, takes {size(tensor.size_bytes)}" if tensor else "It lists no weight"
    if limit is None:
        verdict.add(Status.UNKNOWN, "buffer_too_large", f"{text}, and the profile gives no largest buffer")
        return verdict.record("")
    text += f", and a buffer may have {size(limit)}"
    if tensor and tensor.size_bytes > limit and footprint.splits_weights:
        verdict.add(Status.WARNING, "buffer_too_large", f"{text}. native splits it, as most runtimes do not")
    elif tensor and tensor.size_bytes > limit:
        verdict.add(Status.MISFIT, "buffer_too_large", text)
    elif unlisted > limit:
        verdict.add(Status.UNKNOWN, "buffer_too_large", f"{text}. Its delegates hold {size(unlisted)} that is unlisted")
    return verdict.record(text)


def _largest_buffer(purpose: str, required: int, footprint: Footprint, profile: Profile) -> Record:
    limit, estimated = buffer_limit(profile), "compute_bytes" in footprint.estimates
    verdict = _against(required, limit)
    verdict.details["estimates"] = ["required_bytes"] * estimated
    text = f"The largest buffer for {purpose} takes {'an estimated ' * estimated}{size(required)}"
    if limit is None:
        verdict.add(Status.UNKNOWN, "buffer_too_large", f"{text}, and the profile gives no limit")
        return verdict.record("")
    text += f", and a buffer may have {size(limit)}"
    if required > limit and estimated and purpose == "computing":
        verdict.add(Status.WARNING, "buffer_too_large", f"{text}. A smaller batch than 512 tokens makes it smaller")
    elif required > limit:
        verdict.add(Status.MISFIT, "buffer_too_large", text)
    return verdict.record(text)


def _total(footprint: Footprint, working: Working | None) -> int:
    return footprint.weight_bytes + (working.cache.total_bytes + working.compute.total_bytes if working else 0)


def _longest_context(footprint: Footprint, profile: Profile) -> int:
    """0 if none fits."""
    room, limit = profile.limits.get("working_set_bytes"), buffer_limit(profile) or 1 << 63

    def too_long(context: int) -> bool:
        assert footprint.at
        working = footprint.at(context)
        largest = [working.cache.largest_bytes]
        largest += [] if "compute_bytes" in footprint.estimates else [working.compute.largest_bytes]
        largest += [] if footprint.splits_weights else [heaviest]
        return max(largest) > limit or (room is not None and _total(footprint, working) > room)

    heaviest = max((tensor.size_bytes for tensor in footprint.tensors), default=0)
    return bisect_left(range(1, (footprint.fixed_context or LONGEST_CONTEXT) + 1), True, key=too_long)


def _working_set(footprint: Footprint, working: Working | None, profile: Profile, context: int) -> Record:
    total, room, remarks = _total(footprint, working), profile.limits.get("working_set_bytes"), footprint.remarks
    verdict = _against(total, room)
    verdict.metrics["weight_bytes"] = footprint.weight_bytes
    verdict.details["estimates"] = list(footprint.estimates)
    if working is None:
        text = f"Its weights take {size(total)}" + (f" of {size(room)}" if room else "")
        if room and total > room:
            verdict.add(Status.MISFIT, "out_of_memory", text)
        verdict.add(Status.UNKNOWN, "out_of_memory", f"{text}. Its headers do not tell what else it needs")
        return verdict.record("")

    parts = {
        "kv_cache_bytes": ("cache", working.cache.total_bytes),
        "compute_bytes": ("compute", working.compute.total_bytes),
    }
    verdict.metrics |= {name: count for name, (_, count) in parts.items()} | {"device_bytes": total}
    items = [
        f"{what} {size(n)}{' (estimated)' * (name in footprint.estimates)}" for name, (what, n) in parts.items() if n
    ]
    subject = f"On {footprint.backend}" if footprint.backend else "Laid out as llama.cpp does it,"
    text = f"{subject} it takes {'about ' * bool(footprint.estimates)}{size(total)}"
    text += f" of {size(room)}" if room else ", and the profile gives no working set"
    text += f": {', '.join([f'weights {size(footprint.weight_bytes)}', *items])}"
    if footprint.fixed_context != 0:
        verdict.metrics["context_tokens"] = context
        text += f", for {context:,} tokens. {_spell_longest(footprint, profile, verdict)}"
    text = ". ".join([text, *remarks])
    if footprint.fixed_context and context > footprint.fixed_context:
        figures = {"required_tokens": context, "limit_tokens": footprint.fixed_context}
        verdict.add(
            Status.MISFIT, "dimension_limit", f"It was exported for {footprint.fixed_context:,} tokens", **figures
        )
    elif room and total - working.doubt_bytes > room:
        verdict.add(Status.MISFIT, "out_of_memory", text)
    elif not room or total > room:
        verdict.add(Status.UNKNOWN, "out_of_memory", text)
    return verdict.record(text)


def _spell_longest(footprint: Footprint, profile: Profile, verdict: Verdict) -> str:
    longest, trained = _longest_context(footprint, profile), footprint.trained_context
    if longest == LONGEST_CONTEXT:
        return "The profile's limits do not bound its context"
    if longest and "working_set_bytes" not in profile.limits:
        return f"The largest buffer alone allows a context of {longest:,}"
    verdict.metrics["longest_context_tokens"] = longest
    if not longest:
        return "No context fits"
    beyond = f", and it was trained for {trained:,}" if trained and trained < longest else ""
    return f"The longest context that fits is {'about ' * ('kv_cache_bytes' in footprint.estimates)}{longest:,}{beyond}"


def _dtypes(footprint: Footprint, profile: Profile) -> Record:
    found = sorted({tensor.dtype for tensor in (*footprint.tensors, *footprint.shapes)} - {""})
    verdict = Verdict(details={"dtypes": found})
    for dtype in found:
        has = profile.features.get(dtype) if dtype in ("f16", "bf16") else dtype not in _NO_GPU_HERE_HAS
        lacks = f"It has {dtype} tensors, and the target has no {dtype} arithmetic"
        if has is False and (footprint.widens or dtype == "f16"):
            who = "native widens them" if footprint.widens else "A runtime must widen them"
            verdict.add(Status.WARNING, "unsupported_dtype", f"{lacks}. {who}")
        elif has is False and (dtype == "bf16" or profile.api in ("Metal", "WebGPU")):
            verdict.add(Status.MISFIT, "unsupported_dtype", lacks)
        elif not has and not footprint.widens:
            verdict.add(
                Status.UNKNOWN, "unsupported_dtype", f"It has {dtype} tensors, of which the profile says nothing"
            )
    return verdict.record(
        f"Its tensors are {', '.join(found) or 'all with its delegates'}, none of which the target is known to lack"
    )


def _neural_engine(footprint: Footprint, profile: Profile, context: int) -> Record:
    """Two axes of a tensor can be its batch and channels, as a matrix's are in a convolution. The rest are sides."""
    channels = profile.limits["neural_engine_channels"]
    side = profile.limits.get("neural_engine_side", channels)
    verdict, elsewhere = Verdict(), "so Core ML would run it on the GPU or the CPU unless it is split"
    over = [
        (length, limit, tensor)
        for tensor in (*footprint.tensors, *footprint.shapes)
        for rank, length in enumerate(sorted(tensor.shape, reverse=True))
        if length > (limit := channels if rank < 2 else side)
    ]
    if over:
        length, limit, tensor = max(
            over, key=lambda each: (each[0], "embed" not in each[2].name and "embd" not in each[2].name)
        )
        text = f"{tensor} has an axis over the Neural Engine's {limit:,}, {elsewhere}"
        verdict.add(Status.WARNING, "dimension_limit", text, required_elements=length, limit_elements=limit)
    if context > side and footprint.at:
        text = f"Attention over {context:,} tokens has a side over the Neural Engine's {side:,}, {elsewhere}"
        verdict.add(Status.WARNING, "dimension_limit", text, required_elements=context, limit_elements=side)
    return verdict.record("Every tensor that it lists is within the Neural Engine's dimensions")
