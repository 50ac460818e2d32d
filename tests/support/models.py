"""Tiny random checkpoints, written by transformers, and transformers' answers as the oracle."""

import copy
import functools
import inspect
import json
import random
import shutil

import safetensors.torch
import tokenizers
import torch
import transformers

from engine.config import EngineSettings, TokenizerSource
from engine.models.hf_config import describe_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 300
BOS, EOS, SECOND_EOS = 256, 257, 258
MARKERS = {"<think>": 259, "</think>": 260, "<tool_call>": 261, "</tool_call>": 262}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ greeting or '' }}{% endif %}"
)
# These two write a plain chat as TEMPLATE does, and tools as Qwen's and Llama 3's templates do.
HERMES_TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{{ greeting or '' }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    "{% for c in m.tool_calls %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    """One token per byte, so that most characters span several tokens. It adds a BOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<end>"])
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in MARKERS])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tokenizer_source():
    definition = byte_tokenizer().backend_tokenizer.to_str().encode()
    return TokenizerSource(definition, VOCAB, (EOS, SECOND_EOS))


_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
_GROUPED = _EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
_GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "attention_bias": True}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# What a tiny model of each architecture needs beside a tiny Llama's sizes.
ARCHITECTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "mlp_only_layers": [1], "norm_topk_prob": True},
    "glm4_moe": _GROUPED | {"use_qk_norm": True},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "head_dim": 16, "kv_lora_rank": 48, "q_lora_rank": 40}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
    | {"rope_parameters": _YARN | {"original_max_position_embeddings": 512}},
    "qwen3_next": _HYBRID | _QWEN_EXPERTS | {"attention_bias": True},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _QWEN_EXPERTS,
    "mamba2": {"num_heads": 12, "head_dim": 16, "state_size": 32, "n_groups": 4, "use_bias": True},
}

_WINDOW = {"sliding_window": 20}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
_GEMMA = _WINDOW | {"tie_word_embeddings": True, "final_logit_softcapping": 5.0}
_SLIDING_FIRST = ["sliding_attention", "full_attention"]
_GRANITE = {"embedding_multiplier": 6.0, "attention_multiplier": 0.1}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 2.0}
_LFM2 = {"hidden_size": 128, "layer_types": ["conv", "full_attention", "conv"]}
# These are too many for the tests that run on every entry of ARCHITECTURES.
FAMILIES = {
    "mistral": _WINDOW,
    "ministral3": {
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
        "max_position_embeddings": 512,
    },
    "mixtral": _LOCAL_EXPERTS | _WINDOW,
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {"query_pre_attn_scalar": 200, "layer_types": [*_SLIDING_FIRST, "sliding_attention"]}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": 2 * _SLIDING_FIRST, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {"use_double_wide_mlp": True},
    "gpt_oss": _LOCAL_EXPERTS | _WINDOW | {"intermediate_size": 96, "swiglu_limit": 1.5},
    "minimax_m2": _LOCAL_EXPERTS | {"rotary_dim": 16},
    "phi3": _WINDOW
    | {"pad_token_id": 0}
    | {"hidden_size": 192, "head_dim": 48, "partial_rotary_factor": 0.5},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _GRANITE
    | _LOCAL_EXPERTS
    | {"shared_intermediate_size": 56, "layer_types": ["mamba", "attention", "mamba"]}
    | {"mamba_n_heads": 12, "mamba_n_groups": 4, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "nemotron_h": _EXPERTS
    | {"hybrid_override_pattern": "M-*EME", "num_hidden_layers": 6, "routed_scaling_factor": 2.5}
    | {"moe_shared_expert_intermediate_size": 40, "moe_latent_size": 48, "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 4},
    "lfm2": _LFM2 | {"block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_experts": 8, "num_dense_layers": 1},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
# These are published with a vision tower. Each has the type of its text model, and a tiny tower.
_WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "mistral3": ("ministral3", _VIT),
    "gemma3": ("gemma3_text", _VIT),
    "gemma4": ("gemma4_text", _VIT | {"num_key_value_heads": 2, "position_embedding_size": 4}),
}
_FACTORS = (".D", ".layer_scalar", "router.scale", ".per_expert_scale")


def _auto_class(config):
    if "vision_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_checkpoint(
    folder,
    architecture="llama",
    shard_size="1GB",
    dtype=torch.float32,
    stacks_experts=False,
    **overrides,
):
    """Every parameter is random, and large enough that a wrong cache changes the tokens."""
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    text_type, tower = _WRAPPERS.get(architecture, (architecture, None))
    own = FAMILIES.get(text_type) or ARCHITECTURES.get(text_type.removesuffix("_text"), {})
    sizes = copy.deepcopy(sizes | own | overrides)
    if tower:
        tied = {"tie_word_embeddings": sizes["tie_word_embeddings"]}
        sizes = {"text_config": sizes | {"model_type": text_type}, "vision_config": tower} | tied
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = _auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(1)
    trained = ("correction_bias", "expert_bias", "layer_scalar")
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(trained)]
    for name, parameter in [*model.named_parameters(), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name or name.endswith(_FACTORS):
            parameter.data = 1 + 0.3 * noise
        elif name.endswith("A_log"):  # From heads that forget at once to heads that hardly do.
            parameter.data = 1.5 * noise - 3
        else:
            parameter.data = noise * (0.3 if "bias" in name else 1.5 / parameter.shape[-1] ** 0.5)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    options = {"max_shard_size": shard_size, "save_original_format": not stacks_experts}
    model.to(dtype).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def in_block_fp8(folder, to, **changes):
    """Writes the checkpoint as DeepSeek publishes its own. Returns one of what that then holds."""
    exact, block = shutil.copytree(folder, to / "exact"), (32, 16)
    quantised = shutil.copytree(folder, to / "fp8")
    stored, meant = ({**safetensors.torch.load_file(folder / "model.safetensors")} for _ in "ab")
    for name, weight in meant.items():
        if "proj" in name and weight.ndim == 2:
            grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            scales = (1 + torch.rand(grid, generator=torch.Generator().manual_seed(0))) / 256
            spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], meant[name] = scales, stored[name].float() * spread
    safetensors.torch.save_file(stored, quantised / "model.safetensors")
    safetensors.torch.save_file(meant, exact / "model.safetensors")
    rule = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    edit_config(quantised, quantization_config=rule | {"weight_block_size": block} | changes)
    return quantised, exact


def in_mxfp4(folder, to):
    """Gives gpt-oss random experts as it is published. Also returns transformers' reading of it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantised, exact = (shutil.copytree(folder, to / name) for name in ("mxfp4", "exact"))
    meant = safetensors.torch.load_file(folder / "model.safetensors")
    stored, generator = dict(meant), torch.Generator().manual_seed(0)
    for name in [name for name in meant if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, outputs = stored.pop(name).shape
        shape, options = (experts, outputs, depth // 32), {"generator": generator}
        blocks = torch.randint(256, (*shape, 16), **options).byte()
        scales = torch.randint(121, 124, shape, **options).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).data
    safetensors.torch.save_file(stored, quantised / "model.safetensors")
    safetensors.torch.save_file(meant, exact / "model.safetensors")
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    rule = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_config(quantised, quantization_config=rule)
    return quantised, exact


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def engine_settings(folder, capacity, dtype=None, backend="cpu", **overrides):
    keys = {
        key: overrides.pop(key)
        for key in {"dummy_weights", "quantization", "has_fp8_cache"} & set(overrides)
    }
    model = describe_model(folder, dtype, **keys)
    defaults = {"max_model_len": 512, "max_num_batched_tokens": 32, "poison_free_blocks": True}
    return EngineSettings(model, backend, capacity, **defaults | overrides)


def random_prompt(size, seed, vocab=256):
    generator = random.Random(f"{size} {seed}")
    return [generator.randrange(vocab) for _ in range(size)]


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(folder)
        # Only eager attention has soft caps and sinks.
        attention = "eager" if config.model_type in ("gemma2", "gpt_oss") else None
        is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_causal_lm else _auto_class(config)
        self._model = kind.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        self._greedy = functools.cache(self._generate)

    @torch.inference_mode()
    def logits(self, token_ids):
        return self._model(torch.tensor([token_ids]), use_cache=False).logits[0].float()

    def logprobs(self, token_ids):
        """[tokens, vocab]: row i is for the token after token i."""
        return self.logits(token_ids).log_softmax(1)

    def greedy(self, prompt, count):
        """Ignores EOS."""
        return list(self._greedy(tuple(prompt), count))

    @torch.inference_mode()
    def _generate(self, prompt, count):
        # An older transformers has other names for the cache, and silently ignores `cache`.
        taken = inspect.signature(self._model.forward).parameters
        name = next(each for each in ("cache", "past_key_values", "cache_params") if each in taken)
        tokens, cache, step = [], None, list(prompt)
        for _ in range(count):
            output = self._model(torch.tensor([step]), **{name: cache})
            cache = output.cache_params if name == "cache_params" else output.past_key_values
            step = [int(output.logits[0, -1].argmax())]
            tokens += step
        return tokens
