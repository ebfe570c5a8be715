"""Turns a Hugging Face folder into a GGUF file. test_llama_cpp.py checks its files with an outside reader."""

import json
import re

import numpy as np
import torch
from gguf import TokenType
from safetensors.torch import load_file
from transformers import AutoConfig

import gguf_file

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"granite": "granite", "granitemoehybrid": "granite", "smollm3": "smollm3"}
ARCHITECTURES |= {
    "mixtral": "llama",
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe_text": "qwen35moe",
}
ARCHITECTURES |= {"gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
ARCHITECTURES |= {"laguna": "laguna", "phi": "phi2", "phi3": "phi3", "stablelm": "stablelm"}
MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"experts.{part}": f"ffn_{part}_exps" for part in ("gate", "up", "gate_up", "down")},
    "final_layernorm": "output_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.dense": "attn_output",
    "self_attn.g_proj": "attn_gate",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
}
GEMMA_MODULES = MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
HYBRID_MODULES = MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}

FAMILY_MODULES = {"qwen35": HYBRID_MODULES, "qwen35moe": HYBRID_MODULES}
FAMILY_MODULES |= {"gemma2": GEMMA_MODULES, "gemma3": GEMMA_MODULES, "gemma4": GEMMA_MODULES}


def layer_of_kind(config, kind):
    """The settings of such a layer, where they differ between layers."""
    return config.per_layer_config[config.layer_types.index(kind)] if config.model_type == "gemma4_text" else config


def full_rope(config):
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def head_size(config):
    config = layer_of_kind(config, "full_attention")
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def interleave_halves(rows, config):
    """Within each head, row s * size / 2 + j goes to 2 * j + s."""
    return rows.reshape(-1, 2, head_size(config) // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def tile_value_heads(rows, config):
    """Value head g * ratio + m goes to m * key heads + g."""
    ratio = config.linear_num_value_heads // config.linear_num_key_heads
    return rows.reshape(config.linear_num_key_heads, ratio, -1).swapaxes(0, 1).reshape(rows.shape)


def add_one(norm, config):
    return norm + 1


def decay_rates(a_log, config):
    return -np.exp(a_log)


def slow_llama3(divisors, config):
    rope = config.rope_parameters
    rates = rope["rope_theta"] ** -(np.arange(len(divisors)) / len(divisors))
    turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return divisors / (kept + (1 - kept) / rope["factor"])


def hybrid_values(module, values, config):
    if module.endswith("norm"):
        return values if module == "ssm_norm" else add_one(values, config)
    if module in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, rest = np.split(
            values.squeeze(), [2 * config.linear_num_key_heads * config.linear_key_head_dim]
        )
        return np.concatenate([queries_and_keys, tile_value_heads(rest, config)])
    if module == "ssm_out":
        return tile_value_heads(values.T, config).T
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"):
        return tile_value_heads(decay_rates(values, config) if module == "ssm_a" else values, config)
    return values


def convert_tensor(name, values, architecture, config):
    layer, module, suffix = re.fullmatch(
        r"(?:model\.(?:language_model\.)*)?(?:(?:mtp\.)?layers\.(\d+)\.)?(.+?)(\.weight|\.bias|)", name
    ).groups()
    if name.startswith("mtp."):
        layer = config.num_hidden_layers
    module = FAMILY_MODULES.get(architecture, MODULES)[module]
    if architecture in ("llama", "granite", "granitemoe", "smollm3") and module in ("attn_q", "attn_k"):
        values = interleave_halves(values, config)
    if architecture in ("gemma", "gemma2", "gemma3") and module.endswith("norm"):
        values = add_one(values, config)
    if module == "ffn_gate_inp_shexp":
        values = values.ravel()
    if architecture.startswith("qwen35"):
        values = hybrid_values(module, values, config)
    return ("" if layer is None else f"blk.{layer}.") + module + suffix, values


def sliding_settings(architecture, config):
    keys = {"attention.sliding_window": config.sliding_window}
    size = layer_of_kind(config, "sliding_attention").head_dim
    if rope := config.rope_parameters.get("sliding_attention"):
        keys |= {"rope.freq_base_swa": float(rope["rope_theta"]), "rope.dimension_count_swa": size}
    if architecture == "gemma4":
        owners = config.num_hidden_layers - config.num_kv_shared_layers
        keys |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.key_length_swa": size,
            "attention.value_length_swa": size,
            "attention.head_count_kv": [layer_of_kind(config, kind).num_key_value_heads for kind in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "rope.dimension_count": head_size(config),
            "feed_forward_length": [
                config.intermediate_size * (2 if config.use_double_wide_mlp and i >= owners else 1)
                for i in range(config.num_hidden_layers)
            ],
        }
    if architecture == "laguna":
        keys |= {
            "attention.head_count": config.num_attention_heads_per_layer,
            "leading_dense_block_count": config.mlp_layer_types.count("dense"),
            "expert_weights_scale": config.moe_routed_scaling_factor,
            "expert_weights_norm": True,
            "expert_gating_func": 2,
        }
    return keys


def rope_divisors(config):
    rope, pairs = full_rope(config), head_size(config) // 2
    if rope["rope_type"] == "llama3":
        return {"rope_freqs.weight": slow_llama3(np.ones(pairs), config)}
    if rope["rope_type"] == "proportional":
        return {"rope_freqs.weight": np.where(np.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30)}
    kinds = ("long", "short") if rope["rope_type"] == "longrope" else ()
    return {f"rope_factors_{kind}.weight": np.array(rope[f"{kind}_factor"]) for kind in kinds}


def settings(architecture, config, mtp_blocks):
    rope = full_rope(config)
    keys = {
        "block_count": config.num_hidden_layers + mtp_blocks,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": layer_of_kind(config, "full_attention").num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size(config) * rope.get("partial_rotary_factor", 1)),
    }
    if architecture in ("phi2", "stablelm"):
        keys["attention.layer_norm_epsilon"] = config.layer_norm_eps
    else:
        keys["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, cap, None):
            keys[cap] = getattr(config, cap)
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        gain = 1 + np.log(config.max_position_embeddings / original) / np.log(original)
        keys |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": float(gain**0.5)}
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        keys |= sliding_settings(architecture, config)
    if rope["rope_type"] == "yarn":
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }
    if getattr(config, "moe_intermediate_size", None):
        keys |= {"expert_count": config.num_experts, "expert_feed_forward_length": config.moe_intermediate_size}
    elif getattr(config, "num_local_experts", 0):
        keys["expert_count"] = config.num_local_experts
    if "expert_count" in keys:
        keys["expert_used_count"] = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
    if architecture in ("qwen35moe", "laguna"):
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    if architecture.startswith("granite"):
        keys |= {
            "attention.scale": float(config.attention_multiplier),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_scaling),
        }
    if architecture.startswith("qwen35"):
        keys |= {
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "full_attention_interval": config.layer_types.index("full_attention") + 1,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
        }
    if mtp_blocks:
        keys["nextn_predict_layers"] = mtp_blocks
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def vocabulary(folder, config):
    """A byte-level BPE that splits as SmolLM2's does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }


def stack_experts(tensors):
    """Whatever form a layer's experts have, they become one tensor for each projection."""
    parts = {"w1": "gate", "w3": "up", "w2": "down", "output_linear": "down"}
    stacks = {}
    for name in list(tensors):
        if found := re.fullmatch(r"(.+\.\d+)\.\w+\.experts\.(\d+)\.(\w+?)(?:_proj)?\.weight", name):
            layer, index, part = found.groups()
            stacks.setdefault(f"{layer}.experts.{parts.get(part, part)}.weight", {})[int(index)] = tensors.pop(name)
        elif found := re.fullmatch(
            r"(.+\.\d+)\.(?:(?:mlp\.)?experts\.(\w+)_proj|block_sparse_moe\.(\w+_linear)\.weight)", name
        ):
            layer, part = found[1], found[2] or found[3]
            split = ["gate", "up"] if part == "input_linear" else [parts.get(part, part)]
            for each, rows in zip(split, tensors.pop(name).chunk(len(split), 1), strict=True):
                tensors[f"{layer}.experts.{each}.weight"] = rows
    tensors |= {name: torch.stack([stack[i] for i in range(len(stack))]) for name, stack in stacks.items()}


def convert(folder, path):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    architecture = ARCHITECTURES[config.model_type]
    tensors = {
        name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()
    }
    for name in [name for name in tensors if "shared_mlp" in name]:
        parts = ["gate_proj", "up_proj"] if "input_linear" in name else ["down_proj"]
        for part, rows in zip(parts, tensors.pop(name).chunk(len(parts)), strict=True):
            tensors[re.sub(r"shared_mlp\.\w+", f"mlp.{part}", name)] = rows
    stack_experts(tensors)
    arrays = dict(
        convert_tensor(name, tensor.float().numpy(), architecture, config)
        for name, tensor in tensors.items()
        if "visual." not in name
    )
    arrays |= rope_divisors(config)
    metadata = settings(architecture, config, int("mtp.fc.weight" in tensors)) | vocabulary(folder, config)
    gguf_file.save(path, metadata, arrays)
    return path
