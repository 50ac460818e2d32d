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
    sizes = copy.deepcopy(
        sizes | ARCHITECTURES.get(architecture.removesuffix("_text"), {}) | overrides
    )
    kind = transformers.AutoModelForCausalLM
    if architecture in ("qwen3_5", "qwen3_5_moe"):  # As they are published: with a vision tower.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        kind = transformers.AutoModelForImageTextToText
        sizes = {"text_config": sizes, "vision_config": vision | {"out_hidden_size": 96}}
    model = kind.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
    generator = torch.Generator().manual_seed(1)
    biases = [(name, b) for name, b in model.named_buffers() if name.endswith("correction_bias")]
    for name, parameter in [*model.named_parameters(), *biases]:
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name or name.endswith(".D"):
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
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._greedy = functools.cache(self._generate)

    @torch.inference_mode()
    def logits(self, token_ids):
        return self._model(torch.tensor([token_ids])).logits[0].float()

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
