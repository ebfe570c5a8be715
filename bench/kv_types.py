#!/usr/bin/env python3
"""Compare ways of storing keys and values on a real model, by the KL divergence from storing them exactly."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import report
from recall_ways import Tensor, rotation
from report import Row

BLOCK, CHUNK = 32, 64


@dataclass
class Calibration:
    """One layer's, as [kv head, 1, dimension]."""

    key_means: Tensor
    key_weights: Tensor  # keys times these, and queries divided by them, are alike in size in each channel


Rounding = Callable[[Tensor, Calibration], Tensor]  # of [kv head, token, dimension]


def by_token(bits: int) -> Rounding:
    """As q4_0 and q5_0: a block's value of largest magnitude is its lowest level."""

    def rounding(values: Tensor, _: Calibration) -> Tensor:
        blocks, middle = values.unflatten(-1, (-1, BLOCK)), 2 ** (bits - 1)
        step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -middle
        rounded: Tensor = ((blocks / step).nan_to_num().round().clamp(max=middle - 1) * step).flatten(-2)
        return rounded

    return rounding


def by_channel(bits: int) -> Rounding:
    """Each channel has a lowest level and a step for a chunk."""

    def rounding(values: Tensor, _: Calibration) -> Tensor:
        chunks = values.unflatten(-2, (-1, CHUNK))
        low, high = chunks.aminmax(dim=-2, keepdim=True)
        step = (high - low) / (2**bits - 1)
        rounded: Tensor = (((chunks - low) / step).nan_to_num().round() * step + low).flatten(-3, -2)
        return rounded

    return rounding


def rotated(inner: Rounding) -> Rounding:
    return lambda values, known: inner(values @ rotation(values), known) @ rotation(values).mT


def centred(inner: Rounding) -> Rounding:
    return lambda keys, known: inner(keys - known.key_means, known) + known.key_means


def balanced(inner: Rounding) -> Rounding:
    return lambda keys, known: inner(keys * known.key_weights, known) / known.key_weights


def exact(values: Tensor, _: Calibration) -> Tensor:
    return values


WAYS: dict[str, tuple[Rounding, Rounding]] = {  # for keys and for values; all but the first two take 4.5 bits a number
    "keys q4_0, values exact": (rotated(by_token(4)), exact),
    "keys exact, values q4_0": (exact, by_token(4)),
    "q4_0": (rotated(by_token(4)), by_token(4)),
    "q4_0, keys centred": (centred(rotated(by_token(4))), by_token(4)),
    "q4_0, keys centred and balanced": (centred(balanced(rotated(by_token(4)))), by_token(4)),
    "keys by channel": (by_channel(4), by_token(4)),
    "keys by channel after the rotation": (rotated(by_channel(4)), by_token(4)),
    "keys by channel in 5 bits, values rotated in 3": (by_channel(5), rotated(by_token(3))),
    "keys centred and balanced in 5 bits, values rotated in 3": (
        centred(balanced(rotated(by_token(5)))),
        rotated(by_token(3)),
    ),
}


class Attention:
    """The first call of each layer calibrates it. Even the newest keys are rounded, as if their chunk were full."""

    def __init__(self) -> None:
        self.calibrations: dict[int, Calibration] = {}
        self.way: tuple[Rounding, Rounding] = (exact, exact)

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, scaling: float, **__: Any
    ) -> Any:
        if module.layer_idx not in self.calibrations:
            keys, queries = key[0].float(), query[0].float().reshape(key.shape[1], -1, key.shape[-1])
            ratio = queries.square().mean(1, keepdim=True) / keys.var(1, keepdim=True)
            self.calibrations[module.layer_idx] = Calibration(keys.mean(1, keepdim=True), ratio**0.25)
        key, value = (
            rounding(each[0].float(), self.calibrations[module.layer_idx])[None]
            for rounding, each in zip(self.way, (key, value), strict=True)
        )
        attention = torch.nn.functional.scaled_dot_product_attention
        out = attention(query.float(), key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2).to(query.dtype), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("calibration", type=Path, help="a text that calibrates the ways that need it")
    parser.add_argument("text", type=Path, help="the text that is scored")
    parser.add_argument("--tokens", type=int, default=1024, help=f"of each text; a multiple of {CHUNK}")
    parser.add_argument("--dtype", default="float32", help="of the model")
    report.add_flags(parser)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    attention = Attention()
    AttentionInterface.register("rounded", attention)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, attn_implementation="rounded")
    model.to(device)

    def logprobs(path: Path) -> Tensor:
        tokens = tokenizer.encode(path.read_text())[: args.tokens]
        if len(tokens) < args.tokens:
            raise SystemExit(f"{path} has only {len(tokens)} tokens; lower --tokens")
        logits: Tensor = model(torch.tensor([tokens], device=device), use_cache=False).logits
        return logits.float().log_softmax(-1)

    logprobs(args.calibration)
    full = logprobs(args.text)
    rows: list[Row] = []
    for name, way in WAYS.items():
        attention.way = way
        rows.append({"Way": name, "KL": float((full.exp() * (full - logprobs(args.text))).sum(-1).mean())})
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else report.processor()
    report.publish(args, "kv-types", rows, hardware=hardware, model=f"{args.model} in PyTorch")


if __name__ == "__main__":
    main()
