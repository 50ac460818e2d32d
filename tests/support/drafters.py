"""Tiny drafters as they are published, and plain torch to check them by.

Random weights agree on no token, so `train` teaches a model and its drafters a patterned text.
"""

import json
import random
import shutil

import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from cluster.config.schema import ClusterConfig, DecodeConfig, SpeculativeConfig
from cluster.planning.model.drafter import with_drafter
from decode.speculation import budget
from decode.speculation.costs import SpeculationCosts
from decode.speculation.model_drafter import Acceptance
from tests.support.models import (
    ARCHITECTURES,
    EOS,
    VOCAB,
    Oracle,
    byte_tokenizer,
    edit_config,
    write_checkpoint,
)

_NEXT_LAYER = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def drafted(model, method, folder=None, **keys):
    """Returns the model's spec with a drafter, as planning makes it."""
    speculation = SpeculativeConfig(method=method, model=folder and str(folder))
    config = ClusterConfig(
        model=model.folder,
        decode=DecodeConfig(speculative_config=speculation),
        **keys,
    )
    return with_drafter(config, model)


def with_method(settings, method, folder=None, tokens=3):
    model = drafted(settings.model, method, folder)
    return replace(settings, model=model, speculative_method=method, speculative_tokens=tokens)


def always_draft(monkeypatch):
    """Makes every step verify whole drafts, whatever they cost and however bad they are."""
    monkeypatch.setattr(budget, "_free_tokens", lambda settings: 64)
    monkeypatch.setattr(Acceptance, "rate", 0.97)
    monkeypatch.setattr(Acceptance, "chance", lambda *_: 0.97)
    for learns in ("add_step", "add_pass"):
        monkeypatch.setattr(SpeculationCosts, learns, lambda *_: None)


def _decoder(model):
    return getattr(model.model, "language_model", model.model)


def _randomize(module):
    generator = torch.Generator().manual_seed(2)
    for parameter in module.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.3 * noise if noise.ndim == 1 else noise * noise.shape[1] ** -0.5
    return module


class Mtp(nn.Module):
    """Its layer and its last norm are those of `block`, a model of one layer of the same family."""

    def __init__(self, block):
        super().__init__()
        self.block, decoder = block, _decoder(block)
        size, norm = decoder.config.hidden_size, type(decoder.norm)
        norms = (norm(size, decoder.config.rms_norm_eps) for _ in range(2))
        self.own = nn.ModuleList([*norms, nn.Linear(2 * size, size, bias=False)])

    def forward(self, target, states, next_ids):
        """Returns logits, and the states for a further pass."""
        embedded = _decoder(target).embed_tokens(next_ids)
        fused = self.own[2](torch.cat([self.own[0](embedded), self.own[1](states)], -1))
        states = _decoder(self.block)(inputs_embeds=fused, use_cache=False).last_hidden_state
        return target.lm_head(states), states

    def first_states(self, output):
        return output.hidden_states[-1]

    def add_to(self, folder, block_folder):
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"].startswith("qwen"):
            prefix, layer, names = "mtp.", "mtp.layers.0.", _QWEN
        else:
            prefix = layer = f"model.layers.{config['num_hidden_layers']}."
            names = _NEXT_LAYER
            edit_config(folder, num_nextn_predict_layers=1)
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in load_file(block_folder / "model.safetensors").items():
            if "visual" not in name and (own := name.partition(".layers.0.")[2]):
                tensors[layer + own] = tensor
        for name, module in zip(names, [*self.own, _decoder(self.block).norm], strict=True):
            tensors[f"{prefix}{name}.weight"] = module.weight.detach()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_mtp(folder, scratch, architecture, **sizes):
    """Gives a checkpoint of `write_checkpoint` a random MTP layer."""
    one = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    if architecture.startswith("qwen"):
        one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    elif "indexer_types" in sizes:
        one["indexer_types"] = ["full"]
    mtp = Mtp(Oracle(write_checkpoint(scratch, architecture, **sizes | one))._model)
    _randomize(mtp.own)
    mtp.add_to(folder, scratch)
    return mtp


class Eagle3(nn.Module):
    """It follows vLLM's llama_eagle3.py, and has the names of the authors' checkpoints."""

    def __init__(self, size, tapped, token_ids, has_embedding=False, **options):
        super().__init__()
        sizes = {"hidden_size": size, "intermediate_size": size, "head_dim": 32}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
        self.config = transformers.LlamaConfig(
            vocab_size=VOCAB, attn_implementation="sdpa", **sizes
        )
        self.tapped, self.options = tapped, options
        self.midlayer = layer = llama.LlamaDecoderLayer(self.config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * size, 64, bias=False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(size), llama.LlamaRMSNorm(size)
        self.input_norm = llama.LlamaRMSNorm(3 * size) if options.get("norm_before_fc") else None
        self.embed_tokens = nn.Embedding(VOCAB, size) if has_embedding else None
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.lm_head = nn.Linear(size, len(token_ids), bias=False)
        self.register_buffer("d2t", torch.tensor(token_ids) - torch.arange(len(token_ids)))
        self.rotary = llama.LlamaRotaryEmbedding(self.config)

    def first_states(self, output):
        tapped = torch.cat([output.hidden_states[layer] for layer in self.tapped], -1)
        return self.fc(self.input_norm(tapped) if self.input_norm else tapped)

    def forward(self, target, states, next_ids):
        layer, embed = self.midlayer, self.embed_tokens or _decoder(target).embed_tokens
        normed = layer.hidden_norm(states)
        fused = torch.cat([layer.input_layernorm(embed(next_ids)), normed], -1)
        rope = self.rotary(states, torch.arange(states.shape[1])[None])
        states = normed if self.options.get("norm_before_residual") else states
        states = states + layer.self_attn(fused, position_embeddings=rope, attention_mask=None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((*next_ids.shape, VOCAB), -1e4)
        logits[..., self.d2t + torch.arange(len(self.d2t))] = self.lm_head(self.norm(states))
        return logits, self.norm(states) if self.options.get("norm_output") else states

    def save(self, folder, as_speculators=False):
        folder.mkdir(exist_ok=True)
        layer_keys, tensors = self.config.to_dict(), self.state_dict()
        own = {"draft_vocab_size": len(self.d2t), **self.options}
        taps = {"eagle_aux_hidden_state_layer_ids": self.tapped}
        if as_speculators:
            keys = (
                own
                | taps
                | {"speculators_model_type": "eagle3", "transformer_layer_config": layer_keys}
            )
            tensors = {name.replace("midlayer.", "layers.0."): t for name, t in tensors.items()}
        else:
            keys = (
                layer_keys
                | own
                | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": taps}
            )
        (folder / "config.json").write_text(json.dumps(keys))
        save_file(tensors, folder / "model.safetensors")
        return folder


def random_eagle3(**options):
    return _randomize(Eagle3(96, [0, 1, 2], range(7, VOCAB, 2), **options))


@torch.inference_mode()
def expected_draft(oracle, head, tokens, count):
    """Returns the greedy draft after these tokens, and the probability of each of its own."""
    target, draft, probabilities = oracle._model, [], []
    output = target(torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True)
    states = head.first_states(output)
    for _ in range(count):
        logits, after = head(target, states, torch.tensor([tokens[1:] + draft]))
        best = logits[0, -1].softmax(0).max(0)
        draft.append(int(best.indices))
        probabilities.append(float(best.values))
        states = torch.cat([states, after[:, -1:]], 1)
    return draft, probabilities


_LETTERS = range(64, 124)
_SPELLING = random.Random(0)
_WORDS = [[_SPELLING.choice(_LETTERS) for _ in range(_SPELLING.randint(3, 6))] for _ in range(9)]


def patterned_text(size, seed):
    """Words share their letters. Each has one likely successor, and one that is less so."""
    generator, tokens = random.Random(seed), []
    word = generator.randrange(len(_WORDS))
    while len(tokens) < size:
        tokens += _WORDS[word]
        word = (word + (1 if generator.random() < 0.7 else 5)) % len(_WORDS)
    return tokens[:size]


def train(folder, steps=70):
    """Writes `model` with its MTP layer, `eagle3` and `draft_model` into the folder."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "eos_token_id": EOS, "hidden_size": 48, "intermediate_size": 64}
    latent = ARCHITECTURES["deepseek_v3"] | {"num_attention_heads": 2, "num_key_value_heads": 2}
    latent |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}

    def build(kind, **keys):
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **sizes | keys)
        return transformers.AutoModelForCausalLM.from_config(config)

    target = build("deepseek_v3", **latent | {"num_hidden_layers": 2})
    mtp = Mtp(build("deepseek_v3", **latent | {"num_hidden_layers": 1, "first_k_dense_replace": 0}))
    eagle3 = Eagle3(48, [0, 1, 1], _LETTERS)
    small = build("llama", num_hidden_layers=1, num_attention_heads=2, head_dim=32)
    everything = nn.ModuleList([target, mtp, eagle3, small])
    optimizer = torch.optim.Adam(everything.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for step in range(steps):
        tokens = torch.tensor([patterned_text(48, 8 * step + row) for row in range(8)])
        output = target(tokens, use_cache=False, output_hidden_states=True)
        guesses = [(output.logits, 1), (small(tokens, use_cache=False).logits, 1)]
        for head in (mtp, eagle3):
            states = head.first_states(output)
            for ahead in (
                (1, 2, 3) if head is eagle3 else (1, 2)
            ):  # It also learns to go on from its own states.
                logits, states = head(target, states[:, :-1], tokens[:, ahead:])
                guesses.append((logits, ahead + 1))
        losses = (
            functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, ahead:].flatten())
            for logits, ahead in guesses
        )
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        schedule.step()
    for name, model in (("model", target), ("block", mtp.block), ("draft_model", small)):
        model.save_pretrained(folder / name)
    byte_tokenizer().save_pretrained(folder / "model")
    mtp.add_to(folder / "model", folder / "block")
    shutil.rmtree(folder / "block")
    eagle3.save(folder / "eagle3")
    return folder
