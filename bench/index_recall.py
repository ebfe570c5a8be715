#!/usr/bin/env python3
"""Compare ways of choosing pages on a real model, against an oracle that knows the true attention.

A long prefix is read with full attention. What follows it attends, in every layer, only to the pages that each way
chooses. For each way this prints:
  mass     the share of the attention to older pages that the chosen ones hold
  KL       the divergence from full attention over the end of the text
  answers  planted numbers recalled, of those that full attention recalls, with the reply's words forced
  change   the mean change in those answers' log probability, and its mean size
  overlap  the share of a token's ranked pages that the token before chose too
  quotes   passages of the text that are copied on from their first tokens, of those that full attention copies
"""

import argparse
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import report
from recall_attention import Recall
from recall_ways import WAYS, Tensor, Way
from report import Row

QUESTIONS = 10
LEAD, QUOTED = 48, 32  # tokens: the request and the start of a passage, and the rest of it
WORDS = """walrus falcon badger marmot osprey lizard beetle salmon jackal donkey turtle gibbon otter heron bison cobra
ferret lemur magpie panda maple cedar willow tulip orchid clover barley walnut mango radish""".split()  # noqa: SIM905


@dataclass
class Answers:
    right: Tensor  # [question], or for quotes [passage, token]
    logprobs: Tensor


def divergence(full: Tensor, own: Tensor) -> float:
    return float((full.exp() * (full - own)).sum(-1).mean())


class Study:
    def __init__(self, name: str, dtype: str | None) -> None:
        self.recall = Recall()
        AttentionInterface.register("recall", self.recall)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        dtype = dtype or ("float16" if self.device == "cuda" else "float32")
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="recall")
        self.model.to(self.device)
        self.prefix = torch.zeros(0)
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": "@@"}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        self.opening, self.closing = str(chat).split("@@")

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def read(self, text: list[int], tokens: int) -> None:
        """As the start of a user's message, cut to so many tokens."""
        self.recall.prefix.clear()
        self.prefix = torch.tensor((self.encode(self.opening) + text)[:tokens], device=self.device)
        self.model.model(self.prefix[None], use_cache=False)

    def logprobs(self, tails: Tensor, first_partial: list[int], way: Way | None, budget: int) -> Tensor:
        tails = tails.to(self.device)
        self.recall.begin(way, budget, self.prefix, tails, first_partial)
        positions = (torch.arange(tails.shape[1], device=self.device) + len(self.prefix)).expand_as(tails)
        logits: Tensor = self.model(tails, position_ids=positions, use_cache=False).logits
        return logits.float().log_softmax(-1)

    def quoter(self, count: int, dice: random.Random) -> Callable[[Way | None, int], Answers]:
        """Picks passages at all depths of what was read. The result copies them in a given way, token by token."""
        request = self.encode(f"\n\nCopy a passage of that, letter for letter.{self.closing}```\n")
        first = len(self.encode(self.opening))
        part = (len(self.prefix) - first - 1024) // count
        starts = [first + i * part + dice.randrange(part) for i in range(count)]
        tails = [(request + self.prefix[start:].tolist())[: LEAD + QUOTED + 1] for start in starts]
        passages = torch.tensor(tails, device=self.device)

        def quotes(way: Way | None, budget: int) -> Answers:
            logprobs = self.logprobs(passages[:, :-1], [LEAD] * count, way, budget)[:, LEAD:]
            return Answers(logprobs.argmax(-1) == passages[:, LEAD + 1 :], logprobs)

        return quotes

    def plant(self, text: list[int], dice: random.Random) -> Callable[[Way | None, int], Answers]:
        """Reads a haystack of facts with decoys. The result asks its questions in a given way."""
        words, document, tails, asked_at, answer_at = dice.sample(WORDS, len(WORDS)), list(text), [], [], []
        stop = self.encode("end.")[-1]
        for i in range(QUESTIONS):
            for suffix in (words[2 * QUESTIONS + i], words[QUESTIONS + i]):
                name, number = f"{words[i]}-{suffix}", f" {dice.randrange(10**5, 10**6)}"
                at = document.index(stop, dice.randrange(len(text) - 1024)) + 1
                document[at:at] = self.encode(f" The magic number for {name} is{number}.")
            question = self.encode(f"\n\nWhat is the magic number for {name}?{self.closing}")
            lead = question + self.encode(f"The magic number for {name} is")
            tails.append(lead + self.encode(number))
            asked_at.append(len(question))
            answer_at.append(len(lead))
        self.read(document, len(text))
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
    parser.add_argument("--quotes", type=int, default=16, help=f"of {QUOTED} tokens each")
    parser.add_argument("--dtype", help="of the model; by default float16 on a GPU and float32 on the CPU")
    parser.add_argument("--ways", nargs="+", choices=[way.name for way in WAYS], metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    report.add_flags(parser)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    ways = [way for way in WAYS if not args.ways or way.name in args.ways]
    study = Study(args.model, args.dtype)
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

    study.read(text, args.tokens - args.scored_tokens)
    tail = torch.tensor([text[len(study.prefix) - len(study.encode(study.opening)) :][: args.scored_tokens]])
    full = study.logprobs(tail, [0], None, 0)
    quote = study.quoter(args.quotes, dice)
    quoted_in_full = quote(None, 0)
    rows: list[Row] = []
    for way, count, changed in zip(ways, solved, changes, strict=True):
        row: Row = {"Way": way.name, "KL": divergence(full, study.logprobs(tail, [0], way, args.budget))}
        held, mass, again, chosen = study.recall.sums.tolist()
        row |= {"Mass, %": 100 * held / mass, "Overlap, %": 100 * again / chosen}
        if changed:
            change = torch.tensor(changed)
            row[f"Answers, of {solvable}"] = count
            row |= {"Mean change": float(change.mean()), "Mean size of change": float(change.abs().mean())}
        right, own = quoted_in_full.right, quote(way, args.budget)
        row[f"Quotes, of {int(right.all(-1).sum())}"] = int((right & own.right).all(-1).sum())
        row[f"Quoted tokens lost, of {int(right.sum())}"] = int((right & ~own.right).sum())
        row["KL of quotes"] = divergence(quoted_in_full.logprobs, own.logprobs)
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else report.processor()
    report.publish(args, "index-recall", rows, hardware=hardware, model=f"{args.model} in PyTorch")


if __name__ == "__main__":
    main()
