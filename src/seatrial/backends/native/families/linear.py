"""`x @ w.T` in every weight format: for one matrix, for a batch of them, and for experts chosen by id."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from seatrial.backends.native.capabilities import Capabilities
from seatrial.backends.native.dispatch import Dispatch
from seatrial.backends.native.families.heads import SAMPLE_COLUMNS, Placement
from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.backends.native.kernel import LARGEST_TWIN, Kernel, Sample, Sampler, Variant, preferring, scratch_buffer
from seatrial.backends.native.shader import Shader, ceil_div, power_of_two
from seatrial.backends.native.tensor import Tensor
from seatrial.backends.native.weights import Weights


class Matvec(NamedTuple):
    """A tiling of matvec.wgsl. `passes` is how many tiles of rows one workgroup takes."""

    threads: int
    lanes: int
    rows: int
    unroll: int
    passes: int = 1
    fused: bool = False
    pinned: bool = False
    plain: bool = False

    @property
    def name(self) -> str:
        passes = f"-p{self.passes}" if self.passes > 1 else ""
        tiling = f"{self.threads}-l{self.lanes}-r{self.rows}-u{self.unroll}{passes}{'-pinned' * self.pinned}"
        return "matvec-plain" if self.plain else f"{'fused' if self.fused else 'matvec'}-{tiling}"


class Matmul(NamedTuple):
    """A tiling of matmul.wgsl."""

    down: int
    across: int
    tm: int
    tn: int
    depth: int

    @property
    def name(self) -> str:
        return f"tile-{self.down * self.tm}x{self.across * self.tn}-t{self.tm}x{self.tn}-d{self.depth}"


class Norm(NamedTuple):
    """An RMS norm."""

    gain: Tensor
    eps: float


# Each is the best for some shape on an H100 or H200, or needs less of a device than those before it.
FUSED = (
    Matvec(128, 32, 2, 2, fused=True),
    Matvec(128, 32, 2, 2, passes=2, fused=True),
    Matvec(256, 16, 2, 2, fused=True),
    Matvec(256, 32, 2, 2, fused=True, pinned=True),
    Matvec(256, 32, 2, 2, passes=2, fused=True, pinned=True),
    Matvec(256, 128, 2, 2, fused=True, pinned=True),
    Matvec(512, 256, 2, 1, passes=2, fused=True),
)
NARROW_MATVEC, PLAIN_MATVEC = Matvec(64, 8, 2, 1), Matvec(64, 4, 2, 1, plain=True)
MATVECS = (Matvec(128, 32, 2, 2), Matvec(128, 32, 2, 1), Matvec(128, 16, 4, 1), NARROW_MATVEC, PLAIN_MATVEC)
MEDIUM_TILE, SHORT_TILE, SMALL_TILE = Matmul(16, 16, 4, 4, 4), Matmul(4, 16, 4, 4, 4), Matmul(8, 8, 4, 4, 2)
MATMULS = (Matmul(8, 16, 8, 8, 2), Matmul(16, 16, 8, 8, 2), MEDIUM_TILE, SHORT_TILE, SMALL_TILE)

_FUSED_K = (2048, 16_384)
_FUSED_OCTS_A_THREAD = 8
# Up to this many tokens a matrix, reading the weights is the cost. Past the next, the arithmetic is.
_FEW_TOKENS, _MANY_TOKENS = 4, 32


@dataclass(frozen=True)
class Linear(Kernel):
    """Each row of `y` is a slot. With `ids` a slot's id names its matrix, and without them the matrices take equal
    runs of slots. If `x` has fewer rows than `y`, each serves a run of slots.

    A decoder fuses its neighbours in, on f32 tensors: a `norm` of x (8da4w alone), and one of a `residual` to add,
    the SwiGLU of each two results (`gated`), and a `placement` of them, after which y holds the queries alone.
    """

    x: Tensor
    w: Weights
    y: Tensor
    ids: Tensor | None = None
    norm: Norm | None = None
    residual: Tensor | None = None
    gated: bool = False
    placement: Placement | None = None
    scratch: Mapping[str, Buffer] | None = None

    name = "linear"
    variant_names = tuple(tiling.name for tiling in (*FUSED, *MATVECS, *MATMULS))

    @property
    def _int8(self) -> bool:
        return self.w.format == "8da4w"

    @property
    def _tokens(self) -> int:
        """For each matrix, on average."""
        return ceil_div(self.y.rows, self.w.matrices)

    @property
    def _prologue(self) -> dict[str, bool]:
        return {"NORM": True} if self.norm else {}

    @property
    def _epilogue(self) -> dict[str, Any]:
        if self.placement:
            return {"FINISH": "heads", **self.placement.constants}
        return {"FINISH": "gate"} if self.gated else {"FINISH": "residual"} if self.residual else {}

    def shape_class(self) -> tuple[Any, ...] | None:
        if self.y.rows * self.w.n * self.w.k < (1 << 21 if self._tokens <= _FEW_TOKENS else 1 << 26):
            return None
        sizes = map(power_of_two, (self.w.matrices, self.y.rows, self.w.n, self.w.k))
        fused = (*self._prologue, *filter(None, [self._epilogue.get("FINISH")]))
        return self.w.format, self.x.dtype, "routed" if self.ids else "dense", *fused, *sizes

    def streamed(self) -> list[Buffer]:
        return [buffer for part in self.w.parts for buffer in part.buffers.values()]

    def variants(self, device: Capabilities) -> list[Variant]:
        fused = [self.matvec(device, tiling) for tiling in FUSED if self._fuses(tiling)]
        matvecs = [self.matvec(device, tiling) for tiling in MATVECS]
        matmuls = [self.matmul(device, tiling) for tiling in MATMULS]
        if device.software:
            # There a tile takes longer to compile than most cases take to run without it.
            tiled = self._tokens > 2 * _FEW_TOKENS and self.y.rows * self.w.n * self.w.k >= 1 << 24
            order = (SMALL_TILE,) if tiled else (NARROW_MATVEC, PLAIN_MATVEC)
            return preferring([*matvecs, *matmuls, *fused], *(tiling.name for tiling in order))
        if self._tokens <= _FEW_TOKENS:
            return [*fused, *matvecs, *matmuls]
        variants = [*matmuls, *matvecs, *fused]
        if self._tokens <= _MANY_TOKENS:
            return preferring(variants, SHORT_TILE.name)
        return (
            variants if self.y.rows * self.w.n >= 1 << 22 else preferring(variants, MEDIUM_TILE.name, SMALL_TILE.name)
        )

    @property
    def _fused_k(self) -> int:
        return max(power_of_two(self.w.k), _FUSED_K[0])

    def _fuses(self, tiling: Matvec) -> bool:
        return self._int8 and self._fused_k <= min(_FUSED_K[1], 8 * _FUSED_OCTS_A_THREAD * tiling.threads)

    def _shader(self, device: Capabilities, template: str, plain: bool, **tiling: Any) -> Shader:
        if self._int8:
            tiling["PACKED_DOT"] = not plain and "packed_dot" in device.features
        if not self._int8 or tiling.get("FUSED_K"):
            tiling |= {"X": self.x.dtype, **self._prologue}
        tiling |= self._epilogue
        return device.shader(template, Y=self.y.dtype, ROUTED=self.ids is not None, **self.w.constants, **tiling)

    def _quantizer(self, device: Capabilities, plain: bool) -> tuple[Shader, ...]:
        if not self._int8:
            return ()
        subgroups = not plain and "subgroups" in device.features
        threads = 256 if subgroups and not device.software and device.threads >= 256 else 64
        shuffle = device.shuffle_width(threads, subgroups)
        return (
            device.shader(
                "quantize", X=self.x.dtype, THREADS=threads, SHUFFLE=shuffle, PACKED_DOT=False, **self._prologue
            ),
        )

    def matvec(self, device: Capabilities, tiling: Matvec) -> Variant:
        shader = self._shader(
            device,
            "matvec",
            tiling.plain,
            THREADS=tiling.threads,
            LANES=tiling.lanes,
            ROWS=tiling.rows,
            UNROLL=tiling.unroll,
            SHUFFLE=device.shuffle_width(tiling.lanes, not tiling.plain),
            RANGE_SHUFFLE=device.shuffle_width(tiling.threads, not tiling.plain),
            PINNED=tiling.pinned,
            FUSED_K=self._fused_k if tiling.fused else 0,
        )
        contender = self._tokens <= _MANY_TOKENS and not (tiling.plain and "subgroups" in device.features)
        fix_sizes = not device.software and self.y.rows <= _FEW_TOKENS and self.shape_class() is not None
        fix_sizes &= not self.placement or math.prod(self.placement.k.shape) <= LARGEST_TWIN
        before = () if tiling.fused else self._quantizer(device, tiling.plain)
        return Variant(tiling.name, (*before, shader), contender, tiling.passes, fix_sizes)

    def matmul(self, device: Capabilities, tiling: Matmul) -> Variant:
        shader = self._shader(
            device,
            "matmul",
            False,
            THREADS=tiling.down * tiling.across,
            DOWN=tiling.down,
            TM=tiling.tm,
            TN=tiling.tn,
            DEPTH=tiling.depth,
        )
        router = (device.shader("route", THREADS=64),) if self.ids else ()
        return Variant(tiling.name, (*self._quantizer(device, False), *router, shader), self._tokens > _FEW_TOKENS)

    def dispatches(self, gpu: Gpu, variant: Variant) -> list[Dispatch]:
        x, w, y = self.x, self.w, self.y
        tensors = {"x": x, "y": y, "ids": self.ids, "residual": self.residual, "gain": self.norm and self.norm.gain}
        buffers = {name: tensor.buffer for name, tensor in tensors.items() if tensor}
        sizes = {"octs": x.octs, "y_octs": y.octs, "eps": self.norm.eps if self.norm else 0.0}
        if self.placement:
            buffers, sizes = buffers | self.placement.buffers, sizes | self.placement.params(y)
        # A token's ids are distinct, so no expert has more slots than there are tokens.
        per_matrix = self.ids.rows if self.ids else self._tokens
        *before, main = variant.shaders
        dispatches = []
        for shader in before:
            if shader.template == "quantize":
                for name, size_bytes in (("x_codes", x.rows * x.cols), ("tokens", x.rows * 8)):
                    buffers[name] = scratch_buffer(gpu, self.scratch, name, size_bytes, "the quantised activations")
                dispatches.append(Dispatch(gpu, shader, x.rows, buffers, **sizes))
            else:
                buffers["counts"] = Buffer(gpu, w.matrices * 4, "the experts' counts")
                buffers["lists"] = Buffer(gpu, w.matrices * per_matrix * 4, "the experts' lists of tokens")
                dispatches.append(Dispatch(gpu, shader, w.matrices, buffers, slots=y.rows, capacity=per_matrix))
        for part in w.parts:
            params = w.params(part) | {"share": y.rows // x.rows, "per_matrix": per_matrix}
            if main.template == "matvec":
                tile = main["THREADS"] // main["LANES"] * main["ROWS"]
                params["per_slot"] = ceil_div(part.rows, tile * variant.spread)
                params["first_slot"] = 0 if self.ids else part.first_matrix * per_matrix
                workgroups = params["per_slot"] * (y.rows if self.ids else part.matrices * per_matrix)
            else:
                params["tiles_down"] = ceil_div(per_matrix, main["DOWN"] * main["TM"])
                params["tiles_across"] = ceil_div(part.rows, main["THREADS"] // main["DOWN"] * main["TN"])
                workgroups = params["tiles_down"] * params["tiles_across"] * part.matrices
            bound = buffers | part.buffers
            dispatches.append(Dispatch(gpu, main, workgroups, bound, **sizes, **params))
        return dispatches

    def twin(self, sampler: Sampler) -> tuple[Kernel, list[Tensor]]:
        y = sampler.result(self.y, *self.y.shape)
        residual = self.residual and sampler.random(self.y, *self.y.shape)[0]
        placed = self.placement and self.placement.twin(sampler)
        twin = replace(self, x=sampler.random(self.x, *self.x.shape)[0], y=y, residual=residual, placement=placed)
        return twin, [y, placed.k, placed.v] if placed else [y]

    def sample(self, sampler: Sampler) -> Sample:
        tokens, n, k = 5, 37, (1280 if self.w.quantized else 531)
        if self._prologue or self._epilogue:
            return self._fused_sample(sampler, tokens, SAMPLE_COLUMNS if self.placement else 2 * n, k)
        x, x_values = sampler.random(self.x, tokens if self.ids else 2 * tokens, k)
        w, w_values = sampler.weights(self.w, 2, n, k)
        y = sampler.result(self.y, 2 * tokens, n)
        if not self.ids:
            return Linear(x, w, y), {y: (x_values.reshape(2, tokens, k) @ w_values.mT).reshape(-1, n)}
        ids = np.array([[token % 2, 1 - token % 2] for token in range(tokens)])
        right = np.einsum("tk,tsnk->tsn", x_values, w_values[ids]).reshape(-1, n)
        return Linear(x, w, y, sampler.tensor(self.ids, ids)), {y: right}

    def _fused_sample(self, sampler: Sampler, tokens: int, n: int, k: int) -> Sample:
        w, w_values = sampler.weights(self.w, n, k)
        # Powers of two, so that what reaches the quantiser is still exact.
        gains = np.ldexp(sampler.rng.choice([-1.0, 1.0], k), sampler.rng.integers(-1, 2, k)) if self.norm else 1.0
        x_values = sampler.values((tokens, k)) / gains / 32
        sample = replace(self, x=sampler.tensor(self.x, x_values), w=w, scratch=None)
        right = x_values * gains @ w_values.T
        if self.norm:
            sample = replace(sample, norm=Norm(sampler.tensor(self.norm.gain, np.asarray(gains)), 1.0 / 256))
            right /= np.sqrt(np.square(x_values).mean(axis=-1, keepdims=True) + 1.0 / 256)
        if self.placement:
            placement, q, placed = self.placement.sample(sampler, right)
            return replace(sample, y=q, placement=placement), placed
        if self.gated:
            right = right[:, ::2] / (1 + np.exp(-right[:, ::2])) * right[:, 1::2]
        elif self.residual:
            residual, added = sampler.random(self.residual, tokens, n)
            sample, right = replace(sample, residual=residual), right + added
        sample = replace(sample, y=sampler.result(self.y, *right.shape))
        return sample, {sample.y: right}
