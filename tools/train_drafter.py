#!/usr/bin/env python3
"""Train a small DFlash drafter for a model, on that model's own greedy continuations of a text.

It takes about a minute on a GPU and is no match for a published drafter. It shows that the engine's captures,
positions and masks are those of training: if they were not, it would be accepted no more than an untrained one.

    train_drafter.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt drafter/ [--steps 0]
"""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

EPSILON = 1e-6
OPENING_TOKENS, GENERATED_TOKENS = 48, 144
SEQUENCES_PER_STEP, BLOCKS_PER_SEQUENCE = 64, 12


@dataclass
class Config:
    hidden_size: int
    num_target_layers: int
    vocab_size: int
    target_layer_ids: list[int]
    mask_token_id: int
    layer_types: list[str]
    intermediate_size: int = 1024
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 64
    block_size: int = 8
    sliding_window: int = 2048
    rope_theta: float = 1e4


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        hidden, size, wide = config.hidden_size, config.head_dim, config.intermediate_size
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        self.input_layernorm = nn.RMSNorm(hidden, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPSILON)
        self.self_attn = nn.ModuleDict(
            {"q_proj": linear(hidden, queries), "o_proj": linear(queries, hidden)}
            | {f"{part}_proj": linear(hidden, keys) for part in "kv"}
            | {f"{part}_norm": nn.RMSNorm(size, EPSILON) for part in "qk"}
        )
        self.mlp = nn.ModuleDict(
            {"gate_proj": linear(hidden, wide), "up_proj": linear(hidden, wide), "down_proj": linear(wide, hidden)}
        )

    def heads(self, part: str, rows: Tensor, positions: Tensor) -> Tensor:
        """[batch, head, row, dimension]"""
        size = self.config.head_dim
        heads: Tensor = self.self_attn[f"{part}_proj"](rows).unflatten(-1, (-1, size)).transpose(1, 2)
        if part == "v":
            return heads
        rates = self.config.rope_theta ** -(torch.arange(0, size, 2, device=rows.device) / size)
        angles = positions[:, None, :, None] * rates
        a, b = self.self_attn[f"{part}_norm"](heads.float()).chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def forward(self, rows: Tensor, features: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
        """`positions` and the columns of `seen` are those of the features and then of the rows."""
        normed = self.input_layernorm(rows)
        keys, values = (self.heads(part, torch.cat([features, normed], 1), positions) for part in "kv")
        queries = self.heads("q", normed, positions[:, features.shape[1] :])
        mixed = functional.scaled_dot_product_attention(queries, keys, values, seen[:, None], enable_gqa=True)
        rows = rows + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(rows)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        out: Tensor = rows + self.mlp["down_proj"](gated)
        return out


class Drafter(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.fc = linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, EPSILON)
        self.layers = nn.ModuleList(Layer(config) for _ in config.layer_types)
        self.norm = nn.RMSNorm(config.hidden_size, EPSILON)

    def forward(self, target: Any, tokens: Tensor, anchors: Tensor) -> Tensor:
        """The logits of the tokens after each of the positions `anchors`: [batch, anchor, block_size - 1, token]."""
        config, device = self.config, tokens.device
        with torch.no_grad():
            states = target.model(tokens, output_hidden_states=True).hidden_states
            blocks = torch.full((*anchors.shape, config.block_size), config.mask_token_id, device=device)
            blocks[..., 0] = tokens.gather(1, anchors)
            rows = target.get_input_embeddings()(blocks.flatten(1)).float()
        features = self.hidden_norm(self.fc(torch.cat([states[i + 1] for i in config.target_layer_ids], -1)).float())

        history = torch.arange(tokens.shape[1], device=device).expand_as(tokens)
        own = (anchors[..., None] + torch.arange(config.block_size, device=device)).flatten(1)
        positions = torch.cat([history, own], 1)
        block = torch.arange(own.shape[1], device=device) // config.block_size
        earlier = history[:, None] < anchors[:, block, None]
        seen = torch.cat([earlier, (block == block[:, None]).expand(len(tokens), -1, -1)], 2)
        distance = own[..., None] - positions[:, None]
        near = seen & (distance >= 0) & (distance < config.sliding_window)
        for layer, kind in zip(self.layers, config.layer_types, strict=True):
            rows = layer(rows, features, positions, near if kind == "sliding_attention" else seen)
        logits: Tensor = target.lm_head(self.norm(rows).unflatten(1, (-1, config.block_size))[:, :, 1:])
        return logits

    def save(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        settings = asdict(self.config)
        nested = {key: settings.pop(key) for key in ("target_layer_ids", "mask_token_id")}
        settings |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "dflash_config": nested}
        settings |= {"num_hidden_layers": len(self.layers), "rms_norm_eps": EPSILON}
        (folder / "config.json").write_text(json.dumps(settings, indent=2))
        save_file({name: w.to("cpu", dtype) for name, w in self.state_dict().items()}, folder / "model.safetensors")


def write_texts(target: Any, text: Tensor, count: int) -> Tensor:
    openings = text[torch.randint(len(text) - OPENING_TOKENS, (count, 1)) + torch.arange(OPENING_TOKENS)]
    limits = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS, "do_sample": False}
    batches = (batch.to(target.device) for batch in openings.split(4096))
    return torch.cat([target.generate(batch, attention_mask=torch.ones_like(batch), **limits) for batch in batches])


def train(drafter: Drafter, target: Any, texts: Tensor, steps: int) -> None:
    ahead = torch.arange(1, drafter.config.block_size, device=texts.device)
    weights = (-ahead / 4).softmax(0)  # a later candidate counts only if the earlier ones were right
    optimizer = torch.optim.AdamW(drafter.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.05)
    for step in range(steps):
        tokens = texts[torch.randint(len(texts), (SEQUENCES_PER_STEP,))]
        shape = SEQUENCES_PER_STEP, BLOCKS_PER_SEQUENCE
        anchors = torch.randint(OPENING_TOKENS, tokens.shape[1] - len(ahead), shape, device=texts.device)
        wanted = tokens.gather(1, (anchors[..., None] + ahead).flatten(1))
        with torch.autocast(texts.device.type, torch.bfloat16):
            logits = drafter(target, tokens, anchors)
            losses = functional.cross_entropy(logits.flatten(0, 2), wanted.flatten(), reduction="none")
        loss = (losses.view(-1, len(ahead)) @ weights).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(drafter.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step + 1 == steps:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--texts", type=int, default=8192, help="continuations to train on")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    target.to(device).requires_grad_(False)
    depth, vocabulary = target.config.num_hidden_layers, target.config.vocab_size
    captures = [depth // 8, depth // 2, depth - 3]
    config = Config(target.config.hidden_size, depth, vocabulary, captures, vocabulary - 1, ["full_attention"] * 2)
    drafter = Drafter(config).to(device)
    if args.steps > 0:
        text = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text(), add_special_tokens=False)
        train(drafter, target, write_texts(target, torch.tensor(text), args.texts), args.steps)
    drafter.save(args.folder)


if __name__ == "__main__":
    main()
