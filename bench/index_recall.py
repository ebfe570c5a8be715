#!/usr/bin/env python3
"""Compare ways of choosing pages on a real model, against an oracle that knows the true attention.

A long prefix is read with full attention. What follows it attends, in every layer, only to the pages that each way
chooses. For each way this prints:
  mass     the share of the attention to older pages that the chosen ones hold
  KL       the divergence from full attention over the end of the text
  answers  planted numbers recalled, of those that full attention recalls, with the reply's words forced
  change   the mean change in those answers' log probability, and its mean size
  overlap  the share of a token's ranked pages that the token before chose too
"""

import argparse
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import report
from report import Row

Tensor = torch.Tensor
Coder = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # queries and keys, to what stands for them in the index
PAGE, QUESTIONS = 16, 10
NOISE_SCALE = 0.75  # the engine's
STEPS = {1: 2.0, 2: 1.25, 4: 0.42}  # the best even steps for normal values, in mean magnitudes
WORDS = """walrus falcon badger marmot osprey lizard beetle salmon jackal donkey turtle gibbon otter heron bison cobra
ferret lemur magpie panda maple cedar willow tulip orchid clover barley walnut mango radish""".split()  # noqa: SIM905


def rotate(values: Tensor) -> Tensor:
    size = values.shape[-1]
    hadamard = torch.ones(1, 1)
    while len(hadamard) < size:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    flips = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return values @ (flips * hadamard / math.sqrt(size)).to(values.device)


def code(bits: int, *, centred: bool = False, scale: str = "dropped", pooled: int = 1, kept: float = 1) -> Coder:
    """`bits` for each of the `kept` share of rotated dimensions, of the mean of each `pooled` keys; 0 is exact.

    A key's own scale is "dropped" once it is coded, or "kept"; or all keys are coded at a "shared" one.
    """

    def coder(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        keys = rotate(keys - keys.mean(-2, keepdim=True) if centred else keys)
        keys = keys.unflatten(-2, (-1, pooled)).mean(-2)
        if bits:
            own = keys.abs().mean(-1, keepdim=True) * STEPS[bits]
            usual = own.mean(-2, keepdim=True)
            levels = (
                (keys / (usual if scale == "shared" else own)).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
            )
            keys = (levels + 0.5) * (own if scale == "kept" else usual)
        size = int(kept * keys.shape[-1])
        return rotate(queries)[..., :size], keys.repeat_interleave(pooled, -2)[..., :size]

    return coder


def noise(layer: int, kv_heads: int, pages: Tensor) -> Tensor:
    """[kv head, 1, page], as in attention_ops.h."""
    heads = torch.arange(kv_heads, device=pages.device)[:, None, None]
    turns = (pages * 0x9E3779B9 + layer * 0xC13FA9A9 + heads * 0x91E10DA5) % 2**32
    return -((turns + 0.5) / 2**32).log()


@dataclass
class Way:
    name: str
    coder: Coder = field(default_factory=lambda: code(0))
    page: int = PAGE
    best_head: bool = False  # rank by the largest share of any head, not by their sum
    unread: bool = False  # the mean value stands in for the pages left out
    noise_scale: float = 0  # how much noise counts beside a page's rank; a page that needed it is weighted up
    stands_for: float | None = None  # the most pages that a drawn one does, if not as in the engine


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
]


class Recall:
    """The model's attention. The first call of each layer is the prefix; later ones are a batch of continuations."""

    def __init__(self) -> None:
        self.prefix: dict[int, tuple[Tensor, Tensor]] = {}
        self.way: Way | None = None
        self.budget = self.layer = 0
        self.first_partial = torch.zeros(1)  # [batch]: rows before it belong to the prompt
        self.sums = torch.zeros(4)  # mass held, mass of all older pages, pages chosen again, pages chosen

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, scaling: float, **__: Any
    ) -> Any:
        if module.layer_idx not in self.prefix:
            self.prefix[module.layer_idx] = key, value
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None
        rows, self.layer = query.shape[2], module.layer_idx
        keys, values = (
            torch.cat([old.expand(len(new), -1, -1, -1), new], 2).float()
            for old, new in zip(self.prefix[module.layer_idx], (key, value), strict=True)
        )
        queries = (query.float() * scaling).unflatten(1, (key.shape[1], -1)).flatten(2, 3)
        positions = torch.arange(keys.shape[2] - rows, keys.shape[2], device=keys.device)
        scores = (queries @ keys.mT).unflatten(2, (-1, rows))  # [batch, kv head, member, row, token]
        scores[..., -rows:].masked_fill_(positions > positions[:, None], -math.inf)
        unread = self.leave_out(self.way, queries, keys, scores, positions) if self.way else None
        out = (scores.softmax(-1).flatten(2, 3) @ values).unflatten(2, (-1, rows))
        if unread is not None:
            out = out.lerp(values.mean(2)[:, :, None, None], (unread - scores.logsumexp(-1)).sigmoid()[..., None])
        return out.flatten(1, 2).transpose(1, 2).to(query.dtype), None

    def leave_out(self, way: Way, queries: Tensor, keys: Tensor, scores: Tensor, positions: Tensor) -> Tensor | None:
        """Masks the scores of the pages not chosen. Returns their estimated log mass if the way uses it."""
        pages = self.budget // way.page
        first = math.ceil(min(max(self.budget // 32, 16), 64) / way.page)
        recent = math.ceil(max(self.budget // 8, 48) / way.page)
        numbers = torch.arange(keys.shape[2] // way.page, device=keys.device)
        older = (numbers >= first) & (numbers <= positions[:, None] // way.page - recent)
        partial = (positions - positions[0] >= self.first_partial[:, None])[:, None, :, None]

        coded_queries, coded_keys = way.coder(queries, keys)
        masses = (coded_queries @ coded_keys.mT).view_as(scores).unflatten(-1, (-1, way.page)).logsumexp(-1)
        shares = masses.masked_fill(~older, -math.inf).log_softmax(-1)
        ranks = shares.amax(2) if way.best_head else shares.logsumexp(2)
        ranked = pages - first - recent
        best = (ranks + way.noise_scale * noise(self.layer, ranks.shape[1], numbers)).topk(ranked)
        chosen = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, best.indices, True)
        left_out = (older & ~chosen & partial)[:, :, None]

        true = scores.softmax(-1).unflatten(-1, (-1, way.page)).sum((2, -1)) * older
        again = chosen[:, :, 1:] & chosen[:, :, :-1]
        self.sums += torch.stack([(true * chosen).sum(), true.sum(), again.sum(), chosen[:, :, 1:].sum()]).cpu()
        paged = scores.unflatten(-1, (-1, way.page))
        paged.masked_fill_(left_out[..., None], -math.inf)
        if way.noise_scale:
            max_log_weight = math.log(way.stands_for or max(8, ranked / 3))
            log_weight = ((best.values[..., -1:] - ranks) / way.noise_scale).clamp(0, max_log_weight)
            paged += log_weight.where(chosen & partial, 0)[:, :, None, :, :, None]
        return masses.masked_fill(~left_out, -math.inf).logsumexp(-1) if way.unread else None


@dataclass
class Answers:
    right: Tensor  # [question]
    logprobs: Tensor


class Study:
    def __init__(self, name: str) -> None:
        self.recall = Recall()
        AttentionInterface.register("recall", self.recall)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        dtype = torch.float16 if self.device == "cuda" else torch.float32
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="recall")
        self.model.to(self.device)
        self.length = 0

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def read(self, prefix: list[int]) -> None:
        self.recall.prefix.clear()
        self.length = len(prefix)
        self.model.model(torch.tensor([prefix], device=self.device), use_cache=False)

    def logprobs(self, tails: Tensor, first_partial: list[int], way: Way | None, budget: int) -> Tensor:
        self.recall.way, self.recall.budget = way, budget
        self.recall.first_partial = torch.tensor(first_partial, device=self.device)
        self.recall.sums.zero_()
        positions = (torch.arange(tails.shape[1], device=self.device) + self.length).expand_as(tails)
        logits: Tensor = self.model(tails.to(self.device), position_ids=positions, use_cache=False).logits
        return logits.float().log_softmax(-1)

    def plant(self, text: list[int], dice: random.Random) -> Callable[[Way | None, int], Answers]:
        """Reads a haystack of facts with decoys. The result asks its questions in a given way."""
        words, document, tails, asked_at, answer_at = dice.sample(WORDS, len(WORDS)), list(text), [], [], []
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": "@@"}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        opening, closing = str(chat).split("@@")
        stop = self.encode("end.")[-1]
        for i in range(QUESTIONS):
            for suffix in (words[2 * QUESTIONS + i], words[QUESTIONS + i]):
                name, number = f"{words[i]}-{suffix}", f" {dice.randrange(10**5, 10**6)}"
                at = document.index(stop, dice.randrange(len(text) - 1024)) + 1
                document[at:at] = self.encode(f" The magic number for {name} is{number}.")
            question = self.encode(f"\n\nWhat is the magic number for {name}?{closing}")
            lead = question + self.encode(f"The magic number for {name} is")
            tails.append(lead + self.encode(number))
            asked_at.append(len(question))
            answer_at.append(len(lead))
        self.read((self.encode(opening) + document)[: len(text)])
        padded = torch.tensor([tail + [0] * (64 - len(tail)) for tail in tails])

        def answers(way: Way | None, budget: int) -> Answers:
            logprobs = self.logprobs(padded, asked_at, way, budget)[:, :-1].cpu()
            right = logprobs.argmax(-1) == padded[:, 1:]
            own = logprobs.gather(-1, padded[:, 1:, None])[..., 0]
            numbers = [(i, slice(answer_at[i] - 1, len(tail) - 1)) for i, tail in enumerate(tails)]
            return Answers(
                torch.stack([right[at].all() for at in numbers]), torch.stack([own[at].sum() for at in numbers])
            )

        return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=4096, help="a multiple of 64")
    parser.add_argument("--budget", type=int, default=512)
    parser.add_argument("--scored-tokens", type=int, default=256, help="a multiple of 64")
    parser.add_argument("--haystacks", type=int, default=2, help=f"with {QUESTIONS} questions each")
    parser.add_argument("--ways", nargs="+", choices=[way.name for way in WAYS], metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    report.add_flags(parser)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    ways = [way for way in WAYS if not args.ways or way.name in args.ways]
    study = Study(args.model)
    text = study.encode("\n\n".join(path.read_text() for path in args.text))[: args.tokens]
    if len(text) < args.tokens:
        raise SystemExit(f"the text has only {len(text)} tokens; lower --tokens")

    solvable, solved = 0, [0] * len(ways)
    changes: list[list[float]] = [[] for _ in ways]
    dice = random.Random(args.seed)
    for _ in range(args.haystacks):
        answers = study.plant(text[: -args.scored_tokens], dice)
        in_full = answers(None, 0)
        solvable += int(in_full.right.sum())
        for i, way in enumerate(ways):
            own = answers(way, args.budget)
            solved[i] += int((own.right & in_full.right).sum())
            changes[i] += (own.logprobs - in_full.logprobs)[in_full.right].tolist()

    study.read(text[: -args.scored_tokens])
    tail = torch.tensor([text[-args.scored_tokens :]])
    full = study.logprobs(tail, [0], None, 0)
    rows: list[Row] = []
    for way, count, changed in zip(ways, solved, changes, strict=True):
        divergence = (full.exp() * (full - study.logprobs(tail, [0], way, args.budget))).sum(-1).mean()
        held, mass, again, chosen = study.recall.sums.tolist()
        change = torch.tensor(changed)
        rows.append(
            {
                "Way": way.name,
                "Mass, %": 100 * held / mass,
                "KL": float(divergence),
                f"Answers, of {solvable}": count,
                "Mean change": float(change.mean()),
                "Mean size of change": float(change.abs().mean()),
                "Overlap, %": 100 * again / chosen,
            }
        )
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else report.processor()
    report.publish(args, "index-recall", rows, hardware=hardware, model=f"{args.model} in PyTorch")


if __name__ == "__main__":
    main()
