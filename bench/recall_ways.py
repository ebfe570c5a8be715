"""Ways of coding keys and of choosing pages, for index_recall.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Tensor = torch.Tensor
# From keys [kv head, token, dimension] and the second moments of their queries, what stands for them in the index.
Coder = Callable[[Tensor, Tensor], Tensor]
PAGE = 16
STRETCH = 4096  # tokens that share whatever is fitted, so that a key's code depends on no text far after it
NOISE_SCALE = 0.75  # the engine's
STEPS = {1: 2.0, 2: 1.25, 4: 0.42}  # the best even steps for normal values, in mean magnitudes


def rotation(keys: Tensor) -> Tensor:
    size = keys.shape[-1]
    hadamard = torch.ones(1, 1)
    while len(hadamard) < size:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    flips = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (flips * hadamard / math.sqrt(size)).to(keys.device)


def levels(steps: Tensor, bits: int) -> Tensor:
    return steps.floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) + 0.5


def code(bits: int, *, centred: bool = False, scale: str = "dropped", pooled: int = 1, kept: float = 1) -> Coder:
    """`bits` for each of the `kept` share of rotated dimensions, of the mean of each `pooled` keys; 0 is exact.

    A key's own scale is "dropped" once it is coded, or "kept"; or all keys are coded at a "shared" one.
    """

    def coder(keys: Tensor, _: Tensor) -> Tensor:
        mean = keys.mean(-2, keepdim=True) * centred
        turn = rotation(keys)
        turned = ((keys - mean) @ turn).unflatten(-2, (-1, pooled)).mean(-2)
        if bits:
            own = turned.abs().mean(-1, keepdim=True) * STEPS[bits]
            usual = own.mean(-2, keepdim=True)
            turned = levels(turned / (usual if scale == "shared" else own), bits) * (own if scale == "kept" else usual)
        size = int(kept * keys.shape[-1])
        rounded: Tensor = (turned[..., :size] @ turn.mT[:size]).repeat_interleave(pooled, -2) + mean
        return rounded

    return coder


def axes(*, fine: int, coarse: int, weighted: bool = False) -> Coder:
    """Two bits on each of a stretch's `fine` principal axes, and one on each of the next `coarse`.

    If `weighted`, error counts as it does in scores. That needs the queries, which a disk cache does not keep.
    """

    def code_stretch(keys: Tensor, moments: Tensor) -> Tensor:
        spreads, directions = torch.linalg.eigh(moments)
        metric = directions * spreads[:, None].clamp(min=1e-6).sqrt() if weighted else directions
        mean = keys.mean(-2, keepdim=True)
        measured = (keys - mean) @ metric
        basis = torch.linalg.eigh(measured.mT @ measured).eigenvectors.flip(-1)[..., : fine + coarse]
        parts = []
        for bits, along in zip((2, 1), (measured @ basis).split([fine, coarse], -1), strict=True):
            step = along.abs().mean(-2, keepdim=True) * STEPS[bits]
            parts.append(levels(along / step, bits) * step)
        coded: Tensor = torch.cat(parts, -1) @ basis.mT @ metric.inverse() + mean
        return coded

    return lambda keys, moments: torch.cat([code_stretch(each, moments) for each in keys.split(STRETCH, -2)], -2)


def noise(layer: int, kv_heads: int, pages: Tensor) -> Tensor:
    """[kv head, 1, page], as in attention_ops.h."""
    heads = torch.arange(kv_heads, device=pages.device)[:, None, None]
    turns = (pages * 0x9E3779B9 + layer * 0xC13FA9A9 + heads * 0x91E10DA5) % 2**32
    return -((turns + 0.5) / 2**32).log()


def echoes(prefix: Tensor, tail: Tensor, count: int) -> Tensor:
    """[row, count]: the positions in the prefix that follow the longest runs of each row's newest tokens, or else 0."""
    least_run = 3
    runs, found = torch.zeros_like(prefix), []
    for token in tail:
        runs = torch.where(prefix == token, runs.roll(1) + 1, 0)
        best = runs.topk(count)
        found.append(torch.where(best.values >= least_run, best.indices + 1, 0))
    return torch.stack(found)


@dataclass
class Way:
    name: str
    coder: Coder = field(default_factory=lambda: code(0))
    page: int = PAGE
    best_head: bool = False  # rank by the largest share of any head, not by their sum
    unread: bool = False  # the mean value stands in for the pages left out
    noise_scale: float = 0  # how much noise counts beside a page's rank; a page that needed it is weighted up
    stands_for: float | None = None  # the most pages that a drawn one does, if not as in the engine
    first_stage: Coder | None = None  # picks the candidates that `coder` ranks
    candidates: int = 8  # for each ranked page
    shared: bool = False  # a layer's KV heads share their budgets
    echoes: int = 0  # so many of the ranked pages may go to where the newest tokens occurred before


SIGNS_64, AXES_64 = code(1, kept=0.5, centred=True), axes(fine=16, coarse=32)  # bits, for heads of 128

WAYS = [
    Way("oracle"),
    Way("oracle, pages of 4", page=4),
    Way("oracle, pages of 64", page=64),
    Way("oracle, best head", best_head=True),
    Way("oracle, with the unread share", unread=True),
    Way("oracle, drawn", noise_scale=NOISE_SCALE),
    Way("4 bits", code(4)),
    Way("4 bits, drawn", code(4), noise_scale=NOISE_SCALE),
    Way("4 bits, drawn, for 8 at most", code(4), noise_scale=NOISE_SCALE, stands_for=8),
    Way("4 bits, drawn, for 64 at most", code(4), noise_scale=NOISE_SCALE, stands_for=64),
    Way("4 bits, drawn without bias", code(4), noise_scale=1, stands_for=math.inf),
    Way("4 bits, own scale", code(4, scale="kept")),
    Way("2 bits", code(2)),
    Way("2 bits, own scale", code(2, scale="kept")),
    Way("2 bits, shared scale", code(2, scale="shared")),
    Way("2 bits, centred", code(2, centred=True)),
    Way("2 bits, centred, own scale", code(2, centred=True, scale="kept")),
    Way("2 bits, centred, shared scale", code(2, centred=True, scale="shared")),
    Way("2 bits, pages of 4", code(2), page=4),
    Way("2 bits, best head", code(2), best_head=True),
    Way("2 bits, with the unread share", code(2), unread=True),
    Way("2 bits, drawn", code(2), noise_scale=NOISE_SCALE),
    Way("2 bits, drawn, for 8 at most", code(2), noise_scale=NOISE_SCALE, stands_for=8),
    Way("1 bit", code(1)),
    Way("1 bit, centred", code(1, centred=True)),
    Way("1 bit, a quarter of the dimensions", code(1, kept=0.25)),
    Way("1 bit, a quarter of the dimensions, centred", code(1, kept=0.25, centred=True)),
    Way("1 bit, means of 2", code(1, pooled=2)),
    Way("1 bit, means of 4", code(1, pooled=4)),
    Way("1 bit, means of 4, centred", code(1, pooled=4, centred=True)),
    Way("2 bits, means of 8", code(2, pooled=8)),
    Way("2 bits, means of 8, centred", code(2, pooled=8, centred=True)),
    Way("exact means of 4", code(0, pooled=4)),
    Way("exact means of 16", code(0, pooled=16)),
    Way("1 bit, drawn", code(1), noise_scale=NOISE_SCALE),
    Way("1 bit, drawn, with echoes", code(1), noise_scale=NOISE_SCALE, echoes=2),
    Way("2 bits, drawn, with echoes", code(2), noise_scale=NOISE_SCALE, echoes=2),
    Way("2 bits, drawn, heads share", code(2), noise_scale=NOISE_SCALE, shared=True),
    Way("half the signs, then 2 bits", code(2), noise_scale=NOISE_SCALE, first_stage=SIGNS_64),
    Way("half the signs, then 2 bits, with echoes", code(2), noise_scale=NOISE_SCALE, first_stage=SIGNS_64, echoes=2),
    Way("axes, then 2 bits", code(2), noise_scale=NOISE_SCALE, first_stage=AXES_64),
    Way("axes, then 2 bits, with echoes", code(2), noise_scale=NOISE_SCALE, first_stage=AXES_64, echoes=2),
    Way(
        "weighted axes, then 2 bits",
        code(2),
        noise_scale=NOISE_SCALE,
        first_stage=axes(fine=16, coarse=32, weighted=True),
    ),
    Way("axes alone, with echoes", AXES_64, noise_scale=NOISE_SCALE, echoes=2),
]
