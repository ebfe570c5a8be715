"""Attention for `transformers` that reads only the pages that a way chooses, for index_recall.py."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from recall_ways import Tensor, Way, echoes, noise


@dataclass
class Prefix:
    """One layer's. Keys and values are [kv head, token, dimension]."""

    keys: Tensor
    values: Tensor
    moments: Tensor  # [kv head, dimension, dimension], of the queries


class Recall:
    """The first call of each layer is the prefix; later ones are a batch of tails, each of which continues it.

    Only the prefix is coded. A tail's own keys are ranked exactly.
    """

    def __init__(self) -> None:
        self.prefix: dict[int, Prefix] = {}
        self.way: Way | None = None
        self.budget = 0
        self.first_partial: list[int] = []  # of each tail; rows before it belong to the prompt
        self.echoes: list[Tensor] = []  # the same
        self.sums = torch.zeros(4)  # mass held, mass of all older pages, pages chosen again, pages chosen

    def begin(self, way: Way | None, budget: int, prefix: Tensor, tails: Tensor, first_partial: list[int]) -> None:
        self.way, self.budget, self.first_partial = way, budget, first_partial
        self.echoes = [echoes(prefix, tail, way.echoes if way else 0) for tail in tails]
        self.sums.zero_()

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, scaling: float, **__: Any
    ) -> Any:
        queries = (query.float() * scaling).unflatten(1, (key.shape[1], -1))  # [tail, kv head, member, row, dimension]
        if (prefix := self.prefix.get(module.layer_idx)) is None:
            lines = queries[0].flatten(1, 2)
            self.prefix[module.layer_idx] = Prefix(key[0], value[0], lines.mT @ lines / lines.shape[1])
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None
        coders = [self.way.coder, self.way.first_stage] if self.way else []
        stages = [coder(prefix.keys.float(), prefix.moments) for coder in coders if coder]
        results = []
        for tail, (own, new_keys, new_values) in enumerate(zip(queries, key, value, strict=True)):
            scores, *estimates = (self.score(own, old, new_keys) for old in (prefix.keys, *stages))
            unread = self.leave_out(self.way, module.layer_idx, tail, scores, estimates) if self.way else None
            values = torch.cat([prefix.values, new_values], 1).float()
            out = (scores.softmax(-1).flatten(1, 2) @ values).view_as(own)
            if unread is not None:
                out = out.lerp(values.mean(1)[:, None, None], (unread - scores.logsumexp(-1)).sigmoid()[..., None])
            results.append(out.flatten(0, 1))
        return torch.stack(results).transpose(1, 2).to(query.dtype), None

    @staticmethod
    def score(queries: Tensor, old_keys: Tensor, new_keys: Tensor) -> Tensor:
        """[kv head, member, row, token]"""
        rows = new_keys.shape[1]
        keys = torch.cat([old_keys.float(), new_keys.float()], 1)
        scores = (queries.flatten(1, 2) @ keys.mT).view(*queries.shape[:3], -1)
        scores[..., -rows:] += torch.full((rows, rows), -math.inf, device=scores.device).triu(1)
        return scores

    def leave_out(self, way: Way, layer: int, tail: int, scores: Tensor, estimates: list[Tensor]) -> Tensor | None:
        """Masks the scores of the pages not chosen. Returns their estimated log mass if the way uses it."""
        kv_heads, _, rows, tokens = scores.shape
        first = math.ceil(min(max(self.budget // 32, 16), 64) / way.page)
        recent = math.ceil(max(self.budget // 8, 96) / way.page)
        ranked = self.budget // way.page - first - recent
        numbers = torch.arange(tokens // way.page, device=scores.device)
        positions = torch.arange(tokens - rows, tokens, device=scores.device)[:, None]
        older = (numbers >= first) & (numbers <= positions // way.page - recent)
        partial = positions - positions[0] >= self.first_partial[tail]
        paged = scores.unflatten(-1, (-1, way.page))

        def ranks_of(masses: Tensor) -> Tensor:
            # Heads can be compared only by their shares of all attention, that to the first and newest pages included.
            shares = masses.where(older, paged.logsumexp(-1) if way.shared else -math.inf).log_softmax(-1)
            return (shares.amax(1) if way.best_head else shares.logsumexp(1)).masked_fill(~older, -math.inf)

        drawn = way.noise_scale * noise(layer, kv_heads, numbers)
        echoed = torch.zeros_like(older).scatter(-1, self.echoes[tail] // way.page, True) & older
        masses, *coarse = (each.view_as(paged).logsumexp(-1) for each in estimates)
        if coarse:
            wanted = (ranks_of(coarse[0]) + drawn).masked_fill(echoed, math.inf)
            candidate = wanted >= wanted.topk(way.candidates * ranked).values[..., -1:]
            masses = masses.masked_fill((older & ~candidate)[:, None], -math.inf)
        ranks = ranks_of(masses).masked_fill(echoed, math.inf)
        rivals = (ranks + drawn).transpose(0, 1).flatten(1) if way.shared else ranks + drawn
        lowest = rivals.topk(ranked * (kv_heads if way.shared else 1)).values[..., -1:]
        chosen = ranks + drawn >= lowest
        left_out = (older & ~chosen & partial)[:, None]

        true = scores.softmax(-1).view_as(paged).sum((1, -1)) * older
        again = chosen[:, 1:] & chosen[:, :-1]
        self.sums += torch.stack([(true * chosen).sum(), true.sum(), again.sum(), chosen[:, 1:].sum()]).cpu()
        log_weights = torch.zeros_like(ranks)
        if way.noise_scale:
            most = math.log(way.stands_for or max(8, ranked / 3))
            log_weights = ((lowest - ranks) / way.noise_scale).clamp(0, most).where(chosen & partial, 0)
        paged += log_weights[:, None].masked_fill(left_out, -math.inf)[..., None]
        return masses.masked_fill(~left_out, -math.inf).logsumexp(-1) if way.unread else None
