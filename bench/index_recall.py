#!/usr/bin/env python3
"""Compare ways of ranking pages on a real model's queries and keys.

Prints the share of the attention paid to older pages that the best-ranked ones hold, over all layers, heads and the
text's last positions. The first and the newest pages, which are always attended, are left out.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

PAGE, FIRST_PAGES, RECENT_PAGES, QUERIES = 16, 1, 4, 32
Tensor = torch.Tensor


def capture(name: str, text: str, tokens: int) -> list[tuple[Tensor, Tensor]]:
    """Each layer's last queries [heads, QUERIES, size] and its keys [kv_heads, tokens, size], after RoPE."""
    layers: list[tuple[Tensor, Tensor]] = []

    def attend(module: torch.nn.Module, query: Tensor, key: Tensor, *args: Any, **options: Any) -> Any:
        layers.append((query[0, :, -QUERIES:].clone(), key[0].clone()))
        return sdpa_attention_forward(module, query, key, *args, **options)

    AttentionInterface.register("capture", attend)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens]
    if ids.shape[1] < tokens:
        raise SystemExit(f"the text has only {ids.shape[1]} tokens; lower --tokens")
    AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="capture")(ids)
    return layers


def rotation(size: int) -> Tensor:
    hadamard = torch.ones(1, 1)
    while len(hadamard) < size:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    return hadamard / math.sqrt(size) * (torch.randint(2, (size,)) * 2 - 1)


def page_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[kv_heads, group, QUERIES, pages, PAGE]"""
    return torch.einsum("kgqd,ktd->kgqt", queries, keys).reshape(*queries.shape[:3], -1, PAGE)


def rankings(queries: Tensor, keys: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each way's rank of the older pages, [kv_heads, QUERIES, pages]."""

    def older(codes: Tensor) -> Tensor:
        return page_scores(queries, codes)[..., FIRST_PAGES:-RECENT_PAGES, :]

    def summed_share(scores: Tensor) -> Tensor:
        return scores.logsumexp(-1).log_softmax(-1).logsumexp(1)

    magnitudes = keys.abs().mean(-1, keepdim=True)
    own_magnitude = magnitudes[:, None, -QUERIES:, :, None]
    signs = older(keys.sign()) * own_magnitude
    second_bits = older((keys - 1.25 * magnitudes * keys.sign()).sign()) * own_magnitude
    means = keys.reshape(len(keys), -1, PAGE, keys.shape[-1]).mean(2).repeat_interleave(PAGE, 1)
    yield "whole keys", summed_share(older(keys))
    yield "the index with two bits", summed_share(signs + second_bits / 2)
    yield "the index with one bit: signs", summed_share(signs)
    yield "signs, ranked by the best score of any head", signs.amax((1, -1))
    yield "signs times each key's own magnitude", summed_share(older(keys.sign() * magnitudes))
    yield "each page's mean key", summed_share(older(means))
    yield "random pages", torch.rand_like(signs[:, 0, ..., 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--pages", type=int, default=27, help="ranked pages; a budget of 512 tokens has 27")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    held: defaultdict[str, float] = defaultdict(float)
    total = 0.0
    future = torch.arange(args.tokens) > torch.arange(args.tokens - QUERIES, args.tokens)[:, None]
    for queries, keys in capture(args.model, args.text.read_text(), args.tokens):
        kv_heads, _, size = keys.shape
        turn = rotation(size).T
        queries, keys = (queries @ turn / math.sqrt(size)).view(kv_heads, -1, QUERIES, size), keys @ turn
        scores = page_scores(queries, keys)
        weights = scores.flatten(-2).masked_fill(future, -math.inf).softmax(-1).view_as(scores)
        mass = weights.sum((1, -1))[..., FIRST_PAGES:-RECENT_PAGES]
        total += mass.sum().item()
        for name, rank in [("true attention (the oracle)", mass), *rankings(queries, keys)]:
            held[name] += mass.gather(-1, rank.topk(args.pages).indices).sum().item()
    for name, mass_held in held.items():
        print(f"{mass_held / total:6.1%}  {name}")


if __name__ == "__main__":
    main()
