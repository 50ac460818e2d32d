"""LoRA adapters that peft writes, and peft's answers as the oracle."""

import peft
import torch

from engine.lora.files import find_adapter
from engine.lora.targets import lora_targets
from gpucheck.tiny_checkpoints import load_model
from tests.support.models import Oracle

# Between them, these have every option of PEFT's that changes which matrices apply, or their scale.
CONFIGS = (
    {"r": 16, "lora_alpha": 32},
    {"r": 8, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 24},
    {"r": 5, "use_rslora": True},
    {"r": 4, "rank_pattern": {"down_proj": 16, r"1\.self_attn\.k_proj": 1}},
    {"r": 6, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 30, "up_proj": 2, "o_proj": 0.5}},
    {"r": 8, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0, 2]},
    {"r": 3, "target_modules": r".*\.[12]\.mlp\..*proj", "exclude_modules": ["gate_proj"]},
    {"r": 16, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
)


def write_adapter(folder, base, seed=0, dtype=torch.float32, spread=0.5, **config):
    """Its matrices are random, and large enough to change the tokens."""
    config = peft.LoraConfig(**{"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config)
    model, generator = peft.get_peft_model(load_model(base), config), torch.Generator()
    generator.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = (spread * noise / parameter.shape[-1] ** 0.5).to(dtype)
    model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the hub.
    return folder


def peft_oracle(base, adapter):
    def with_adapter(model):
        # It wraps the model's modules in place.
        return peft.PeftModel.from_pretrained(model, adapter).get_base_model()

    return Oracle(base, wrap=with_adapter)


def found(folder, model, max_rank=16):
    return find_adapter(folder.name, str(folder), lora_targets(model, max_rank))
