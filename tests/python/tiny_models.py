"""Random checkpoints of each family, saved by transformers, in which every tensor bears on the logits."""

import copy
import json
import math
from dataclasses import dataclass, field

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import gguf_converter
import gguf_file
import synth_gguf

torch.set_num_threads(1)  # at these sizes, more threads only wait for each other

VOCABULARY = gguf_file.byte_tokenizer(synth_gguf.TEMPLATE)["tokenizer.ggml.tokens"]

# More than three chunks of keys, and more than the original context of the scaled RoPEs.
TOKENS = np.random.default_rng(0).integers(0, 256, 210)

# Keys in f16 move a router's logits by a few parts in ten thousand, which must not change its choice.
LEAST_LEAD = 2e-3

COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": gguf_file.END_OF_TURN,
}
SCALED = {"rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}

SLIDING = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 64, "pad_token_id": None}
GEMMA4 = GEMMA | SLIDING | {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}
GEMMA4_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": SLIDING["layer_types"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": len(VOCABULARY),
}
LAGUNA = EXPERTS | {
    "head_dim": 128,
    "sliding_window": 100,
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [2, 4],
    "shared_expert_intermediate_size": 128,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        "full_attention": {"rope_type": "yarn", "partial_rotary_factor": 0.5, **SCALED},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
LONGROPE |= {"short_factor": [1.0] * 48, "long_factor": [1 + j / 6 for j in range(48)]}


def hybrid(ratio, **settings):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return {
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2 * ratio,
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "rope_parameters": rope,
        **settings,
    }


@dataclass
class Recipe:
    model_type: str
    settings: dict
    dtype: torch.dtype = torch.bfloat16
    sharded: bool = False
    old_rope_keys: bool = False  # as transformers 4 wrote them, and most published models have them
    multimodal: bool = False  # with a vision tower and a block for multi-token prediction
    seed: int = 0  # for a mixture, the first that gives no lead below LEAST_LEAD
    in_gguf: bool = True  # whether GGUF has the keys to describe it
    as_in_memory: bool = False  # with the experts stacked, and not as the family's first files had them
    factors: dict = field(default_factory=dict)  # for the tensors whose names hold these words


RECIPES = {
    "llama-tied-narrow": Recipe(
        "llama",
        {"hidden_size": 96, "intermediate_size": 160, "head_dim": 64, "tie_word_embeddings": True}
        | {"num_attention_heads": 3, "num_key_value_heads": 3},
        torch.float32,
    ),
    "llama3-biases": Recipe(
        "llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, old_rope_keys=True
    ),
    "granite": Recipe("granite", GRANITE),
    "granite4": Recipe(
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 512}
        | {"position_embedding_type": "rope", "mamba_n_heads": 16},
    ),
    "smollm3": Recipe("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "qwen2": Recipe("qwen2", {"num_attention_heads": 2, "num_key_value_heads": 1}, torch.float16),
    "qwen2-yarn": Recipe("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}, old_rope_keys=True),
    "qwen3": Recipe("qwen3", {"head_dim": 128, "num_attention_heads": 6, "tie_word_embeddings": True}, sharded=True),
    "qwen35-ratio1": Recipe("qwen3_5_text", hybrid(1, tie_word_embeddings=True, full_attention_interval=4)),
    "qwen35-ratio2": Recipe("qwen3_5_text", hybrid(2), torch.float32),
    "qwen35-ratio3-multimodal": Recipe(
        "qwen3_5_text", hybrid(3, num_attention_heads=6, num_key_value_heads=1), multimodal=True
    ),
    "mistral-window": Recipe("mistral", {"sliding_window": 100}, in_gguf=False),
    "mixtral": Recipe("mixtral", LOCAL_EXPERTS, seed=1),
    "granitemoe": Recipe("granitemoe", GRANITE | LOCAL_EXPERTS),
    "qwen3moe": Recipe("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, seed=1),
    "qwen3moe-unnormalised-partly-dense": Recipe(
        "qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, seed=5, in_gguf=False
    ),
    "qwen35moe": Recipe(
        "qwen3_5_moe_text", hybrid(2, shared_expert_intermediate_size=512, **EXPERTS), seed=6, as_in_memory=True
    ),
    "gemma": Recipe("gemma", GEMMA),
    "gemma2": Recipe(
        "gemma2",
        GEMMA | SLIDING | {"query_pre_attn_scalar": 64, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": Recipe(
        "gemma3_text", GEMMA | {"num_hidden_layers": 6, "sliding_window": 100, "query_pre_attn_scalar": 64}
    ),
    "gemma4": Recipe("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-moe": Recipe("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | {"global_head_dim": 128}),
    "gemma4-shared-kv": Recipe("gemma4_text", GEMMA4 | GEMMA4_SMALL),
    "laguna": Recipe("laguna", LAGUNA, seed=1),
    "laguna-gate-per-value": Recipe(
        "laguna",
        LAGUNA | {"gating": "per-element", "moe_router_logit_softcapping": 2.0},
        seed=1,
        in_gguf=False,
        as_in_memory=True,
    ),
    "phi2": Recipe("phi", {"hidden_size": 320, "partial_rotary_factor": 0.4}),
    "phi3": Recipe(
        "phi3",
        {
            "hidden_size": 384,
            "pad_token_id": None,
            "original_max_position_embeddings": 128,
            "rope_parameters": LONGROPE,
        },
    ),
    "stablelm": Recipe("stablelm", {"use_qkv_bias": True}),
    "stablelm-parallel": Recipe("stablelm", {"use_parallel_residual": True}, in_gguf=False),
}
# In these, inner values, keys, values, recurrent state or the residual stream pass 65,504, the largest f16.
HUGE = 2**16
BRANCHES = dict.fromkeys(["embed_tokens", "v_proj", "mlp.up_proj"], HUGE)
HUGE_KEYS = {"k_norm": 4 * HUGE, "q_norm": 1 / (4 * HUGE)}
RECIPES |= {
    "huge-keys-with-biases": Recipe(
        "granite",
        {"attention_bias": True, "attention_multiplier": 0.1 / HUGE},
        in_gguf=False,
        factors=BRANCHES | {"k_proj": HUGE},
    ),
    "huge-experts": Recipe(
        "qwen3_moe",
        EXPERTS,
        seed=3,
        in_gguf=False,
        factors={"embed_tokens": HUGE, "v_proj": HUGE, "gate_up_proj": 2**8} | HUGE_KEYS,
    ),
    "huge-state": Recipe(
        "qwen3_5_text", hybrid(2), in_gguf=False, factors=BRANCHES | {"conv1d": 16 * HUGE, "out_proj": HUGE}
    ),
    "huge-stream-shared-kv": Recipe(
        "gemma4_text",
        GEMMA4 | GEMMA4_SMALL,
        in_gguf=False,
        factors=dict.fromkeys(["post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer"], HUGE)
        | HUGE_KEYS,
    ),
}
IN_GGUF = [name for name, recipe in RECIPES.items() if recipe.in_gguf]


def random_weights(name, shape, model_type):
    """Projections keep the size of their input, and no norm is near the identity."""
    less_one = model_type.startswith("qwen3_5") or model_type in ("gemma", "gemma2", "gemma3_text")
    if name.endswith("q_norm.weight") and model_type.startswith("gemma4"):
        return (torch.rand(shape) + 0.5) / shape[0] ** 0.5  # it stands in for the scale of the scores
    if name.endswith("router.scale"):
        return (torch.rand(shape) + 0.5) * shape[0] ** 0.5  # which the router divides by
    if name.endswith("correction_bias"):
        return torch.randn(shape) / 8
    if name.endswith("A_log"):
        return torch.linspace(-3, 0, shape[0])[torch.randperm(shape[0])]  # memories of one to dozens of tokens
    if name.endswith("dt_bias"):
        return torch.linspace(-2, 1, shape[0])[torch.randperm(shape[0])]
    if name.endswith("bias"):
        return torch.randn(shape) / 2
    if len(shape) == 1:
        return torch.rand(shape) + (-0.5 if less_one and "linear_attn" not in name else 0.5)
    return torch.randn(shape) / shape[-1] ** 0.5


def build(recipe):
    config = transformers.AutoConfig.for_model(recipe.model_type, **copy.deepcopy(COMMON | recipe.settings))
    if recipe.multimodal:
        config = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=VISION)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        attention = "eager" if recipe.model_type == "gemma2" else None  # the default leaves out the cap on scores
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    torch.manual_seed(recipe.seed)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        # Values that every 16-bit format holds, so that all files are the same model.
        parameter.data = random_weights(name, parameter.shape, recipe.model_type).bfloat16().float()
        parameter.data *= math.prod(factor for word, factor in recipe.factors.items() if word in name)
    return model.eval()


def save_tokenizer(folder):
    merge = tuple(VOCABULARY[-1])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [merge]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(gguf_file.CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": synth_gguf.TEMPLATE, "eos_token": VOCABULARY[gguf_file.END_OF_TURN]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def use_old_rope_keys(path):
    config = json.loads(path.read_text())
    scaling = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    if scaling["rope_type"] == "yarn":
        scaling["type"] = scaling.pop("rope_type")
    path.write_text(json.dumps(config))


def add_mtp_block(path, config):
    """Published Qwen3.5 checkpoints have one, which transformers neither reads nor writes."""
    tensors, hidden = load_file(path), config.hidden_size
    last = f"model.language_model.layers.{config.num_hidden_layers - 1}."
    block = {name.replace(last, "mtp.layers.0."): t.clone() for name, t in tensors.items() if name.startswith(last)}
    assert block
    block["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden).bfloat16()
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        block[f"mtp.{norm}.weight"] = torch.randn(hidden).bfloat16()
    save_file({name: t.clone() for name, t in tensors.items()} | block, path, {"format": "pt"})


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens, np.int64))[None], use_cache=False).logits[0].numpy()


def closest_routing(model, tokens):
    """The least lead of a chosen expert's logit over that of one left out."""
    leads = [np.inf]

    def watch(router, inputs, output):
        merits = inputs[0].flatten(end_dim=-2) @ router.weight.T
        if hasattr(router, "e_score_correction_bias"):
            merits = 4 * (output[0].sigmoid() + router.e_score_correction_bias)  # a sigmoid's slope is at most 1/4
        ranked = merits.sort(descending=True).values
        used = getattr(model.config, "num_experts_per_tok", None) or model.config.top_k_experts
        leads.append((ranked[:, used - 1] - ranked[:, used]).min().item())

    routers = [
        module
        for name, module in model.named_modules()
        if name.endswith((".gate", ".router", ".router.layer", ".router.proj")) and hasattr(module, "weight")
    ]
    hooks = [router.register_forward_hook(watch) for router in routers]
    reference_logits(model, tokens)
    for hook in hooks:
        hook.remove()
    return min(leads)


class TinyModel:
    def __init__(self, name, directory):
        recipe = RECIPES[name]
        self.model = build(recipe)
        self.logits = reference_logits(self.model, TOKENS)
        assert closest_routing(self.model, TOKENS) > LEAST_LEAD
        self.folder = directory / "model"
        saved = copy.deepcopy(self.model).to(recipe.dtype)
        saved.save_pretrained(
            self.folder, max_shard_size="1MB" if recipe.sharded else "1GB", save_original_format=not recipe.as_in_memory
        )
        save_tokenizer(self.folder)
        if recipe.old_rope_keys:
            use_old_rope_keys(self.folder / "config.json")
        if recipe.multimodal:
            add_mtp_block(self.folder / "model.safetensors", self.model.config.text_config)
        self.gguf = gguf_converter.convert(self.folder, directory / "model.gguf") if recipe.in_gguf else None
