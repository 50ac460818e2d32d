"""Tiny random checkpoints, written by transformers, and transformers' answers as the oracle."""

import functools
import inspect
import json
import random
import shutil

import safetensors.torch
import tokenizers
import torch
import transformers
from msgspec.structs import replace

from engine.config import EngineSettings, TokenizerSource
from engine.models.hf_config import describe_model
from gpucheck.tiny_checkpoints import ARCHITECTURES as ARCHITECTURES
from gpucheck.tiny_checkpoints import BOS, EOS, VOCAB, load_model, random_model
from gpucheck.tiny_checkpoints import FAMILIES as FAMILIES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECOND_EOS = 258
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


def write_checkpoint(
    folder,
    architecture="llama",
    shard_size="1GB",
    dtype=torch.float32,
    stacks_experts=False,
    **overrides,
):
    model = random_model(architecture, **overrides)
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
    model = replace(model, lora=overrides.pop("lora", None))
    defaults = {"max_model_len": 512, "max_num_batched_tokens": 32, "poison_free_blocks": True}
    return EngineSettings(model, backend, capacity, **defaults | overrides)


def random_prompt(size, seed, vocab=256):
    generator = random.Random(f"{size} {seed}")
    return [generator.randrange(vocab) for _ in range(size)]


class Oracle:
    def __init__(self, folder, dtype=torch.float32, wrap=lambda model: model):
        self._model = wrap(load_model(folder, dtype))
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
