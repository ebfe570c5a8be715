"""Ways of coding keys and of choosing pages, for index_recall.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

Tensor = torch.Tensor
# From keys [kv head, token, dimension] and the second moments of their queries, what stands for them in the index.
Coder = Callable[[Tensor, Tensor], Tensor]
PAGE, CHUNK, CENTRE_CODES = 16, 64, 4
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


def rounded(values: Tensor, bits: int) -> Tensor:
    """To even steps, at their own length."""
    steps = levels(values / (values.abs().mean(-1, keepdim=True) * STEPS[bits]), bits)
    scaled: Tensor = steps * (values.norm(dim=-1, keepdim=True) / steps.norm(dim=-1, keepdim=True))
    return scaled


def code(bits: int, *, centres: bool = True, lengths: bool = True, kept: float = 1) -> Coder:
    """The engine's, with `bits` for each of the `kept` share of rotated dimensions."""

    def coder(keys: Tensor, _: Tensor) -> Tensor:
        turn = rotation(keys)
        turned = (keys @ turn).unflatten(-2, (-1, CHUNK))
        centre = torch.zeros_like(turned[..., :1, :])
        for _code in range(CENTRE_CODES * centres):
            centre += rounded(turned.mean(-2, keepdim=True) - centre, bits)
        size = int(kept * keys.shape[-1])
        own = rounded((turned - centre)[..., :size], bits)
        if not lengths:
            norms = own.norm(dim=-1, keepdim=True)
            own *= norms.mean((-2, -3), keepdim=True) / norms
        return (own @ turn.mT[:size] + centre @ turn.mT).flatten(-3, -2)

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
    coder: Coder = lambda keys, _: keys  # noqa: E731
    page: int = PAGE
    best_head: bool = False  # rank by the largest share of any head, not by their sum
    unread: bool = False  # the mean value stands in for the pages left out
    noise_scale: float = NOISE_SCALE  # how much noise counts beside a page's rank; a page that needed it is weighted up
    stands_for: float | None = None  # the most pages that a drawn one does, if not as in the engine
    first_stage: Coder | None = None  # picks the candidates that `coder` ranks
    candidates: int = 8  # for each ranked page
    shared: bool = False  # a layer's KV heads share their budgets
    echoes: int = 0  # so many of the ranked pages may go to where the newest tokens occurred before


AXES_64 = axes(fine=16, coarse=32)  # bits, for heads of 128

WAYS = [
    Way("oracle"),
    Way("oracle, pages of 4", page=4),
    Way("oracle, pages of 64", page=64),
    Way("oracle, best head", best_head=True),
    Way("oracle, not drawn", noise_scale=0),
    Way("oracle, not drawn, with the unread share", noise_scale=0, unread=True),
    Way("1 bit", code(1)),
    Way("1 bit, no centres", code(1, centres=False)),
    Way("1 bit, no lengths", code(1, lengths=False)),
    Way("1 bit, neither", code(1, centres=False, lengths=False)),
    Way("1 bit, less noise", code(1), noise_scale=0.5),
    Way("1 bit, drawn without bias", code(1), noise_scale=1, stands_for=math.inf),
    Way("1 bit, with echoes", code(1), echoes=2),
    Way("1 bit, heads share", code(1), shared=True),
    Way("2 bits", code(2)),
    Way("2 bits, neither", code(2, centres=False, lengths=False)),
    Way("half the signs", code(1, kept=0.5)),
    Way("half the signs, then 2 bits", code(2), first_stage=code(1, kept=0.5)),
    Way("axes", AXES_64),
    Way("axes, then 2 bits", code(2), first_stage=AXES_64),
    Way("weighted axes, then 2 bits", code(2), first_stage=axes(fine=16, coarse=32, weighted=True)),
]
