"""Quantised checkpoints, written by the libraries that publishers use wherever those run on a CPU.

Each writer returns two folders: the quantised checkpoint, and a float32 one of what it stands for.
That one comes from the library too, so no code of ours has touched it.
"""

import gc
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import edit_config

WEIGHTS = "model.safetensors"
# The writers need every matrix to have whole groups.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES_OF = {
    "llama": SIZES,
    "qwen3_moe": SIZES | {"moe_intermediate_size": 64, "num_experts": 4},
    "deepseek_v3": SIZES
    | {"moe_intermediate_size": 64, "kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 32}
    | {"qk_rope_head_dim": 32, "head_dim": 32, "n_routed_experts": 6, "attention_bias": False},
}


def with_tensors(folder, to, tensors, name=WEIGHTS, **config):
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, to / name)
    edit_config(to, **config)
    return to


def _as_modules(tensors):
    """Gives each projection a Linear. transformers would stack the experts, out of their reach."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if name.endswith(("_proj.weight", "_mqa.weight")):
            *parents, last, _ = name.split(".")
            module = root
            for parent in parents:
                if not hasattr(module, parent):
                    module.add_module(parent, torch.nn.Module())
                module = getattr(module, parent)
            module.add_module(last, torch.nn.Linear(1, 1, bias=False))
            linear = getattr(module, last)
            linear.weight = torch.nn.Parameter(tensor.clone(), requires_grad=False)
            linear.out_features, linear.in_features = tensor.shape
    return root


def _observe(linear):
    """Sets a Linear's scales from the range of its weights, which is all that rounding needs."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, rule, global_scale = linear.weight.data, linear.quantization_scheme.weights, None
    grid = (*linear.weight_scale.shape, 1)[:2]
    block = rule.block_structure or (len(weight) // grid[0], weight.shape[1] // grid[1])
    high = torch.nn.functional.max_pool2d(weight[None].float(), block, ceil_mode=True)[0]
    low = -torch.nn.functional.max_pool2d(-weight[None].float(), block, ceil_mode=True)[0]
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.data = global_scale = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low.to(weight), high.to(weight), rule, global_scale)
    linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero.view_as(linear.weight_zero_point))
    for name, value in (("input_scale", 0.05), ("input_global_scale", 100)):
        if hasattr(linear, name):
            getattr(linear, name).fill_(value)


@torch.no_grad()
def by_compressed_tensors(folder, to, preset, format=None, **weight_changes):
    from compressed_tensors import ModelCompressor, quantization

    tensors = load_file(folder / WEIGHTS)
    model, scheme = _as_modules(tensors), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weight_changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config, show_progress=False)
    linears = {n: each for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    meant = dict(tensors)
    for name, linear in linears.items():
        _observe(linear)
        rule = (getattr(linear, "weight_zero_point", None), scheme.weights)
        extra = {"global_scale": getattr(linear, "weight_global_scale", None)}
        codes = quantization.quantize(linear.weight, linear.weight_scale, *rule, **extra)
        scales = linear.weight_scale.float()
        meant[f"{name}.weight"] = quantization.dequantize(codes.float(), scales, *rule, **extra)
        del tensors[f"{name}.weight"]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.quantization_config.ignore = ["lm_head", r"re:.*mlp\.gate$"]
    compressor.compress_model(model)
    quantised = with_tensors(folder, to / "quantised", tensors | model.state_dict())
    compressor.update_config(quantised)
    return quantised, with_tensors(folder, to / "exact", meant)


def by_auto_round(folder, to, format, **options):
    from auto_round import AutoRound

    def write(kind):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        plain = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "amp": False}
        gc.freeze()  # AutoRound collects garbage at every layer, which would take most of its time.
        try:
            rounder = AutoRound(model, tokenizer, **plain | {"group_size": 32} | options)
            rounder.quantize_and_save(str(to / kind.replace(":", "_")), format=kind)
        finally:
            gc.unfreeze()
        return next((to / kind.replace(":", "_")).rglob("config.json")).parent

    exact = write("fake")
    edit_config(exact, quantization_config=None)
    return write(format), exact


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edited(folder, to, change, **config):
    """Copies a checkpoint. `change` takes a quantised module's tensors, and returns others."""
    tensors, modules = {}, {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    for module, parts in modules.items():
        is_quantized = {"scales", "weight_scale"} & set(parts)
        tensors |= {
            f"{module}.{n}": t for n, t in (change(**parts) if is_quantized else parts).items()
        }
    return with_tensors(folder, to, tensors, **config)


# No library that runs here writes the layouts below. They follow their makers' source.


def as_modelopt(nvfp4, to):
    """Takes compressed-tensors' NVFP4."""

    def change(weight_packed, weight_scale, weight_global_scale):
        scales = {"weight_scale_2": 1 / weight_global_scale[0], "input_scale": torch.tensor(0.1)}
        return {"weight": weight_packed, "weight_scale": weight_scale} | scales

    folder = edited(nvfp4, to, change, quantization_config=None)
    rules = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*mlp.gate"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": rules}))
    return folder


def as_modelslim(unpacked, to, kind):
    """Takes compressed-tensors' `int-quantized`, with a scale for each row."""

    def change(weight, weight_scale):
        if kind == "W8A8":  # For a float16 model, deq_scale is a float32's bits in an int64.
            return {
                "weight": weight,
                "input_scale": torch.tensor([0.25]),
                "input_offset": torch.tensor([3.0]),
                "deq_scale": (weight_scale[:, 0] * 0.25).view(torch.int32).long(),
                "quant_bias": -3 * weight.sum(1).int(),
            }
        parts = {"weight_scale": weight_scale, "weight_offset": torch.zeros_like(weight_scale)}
        if kind == "W4A8_DYNAMIC":
            return parts | {
                "weight": weight[0::2] & 15 | weight[1::2] << 4,
                "scale_bias": weight_scale,
            }
        return parts | {"weight": weight}

    folder = edited(unpacked, to, change, quantization_config=None)
    tensors = load_file((folder / WEIGHTS).rename(folder / "quant_model_weights.safetensors"))
    modules = {name.rpartition(".")[0] for name, t in tensors.items() if t.dtype == torch.int8}
    types = {name: kind if name.rpartition(".")[0] in modules else "FLOAT" for name in tensors}
    description = {"version": "1.0.0", "model_quant_type": kind, "group_size": 0} | types
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder


def in_activation_order(gptq, exact, to):
    """Takes 4-bit GPTQ and what it stands for, and shuffles the columns of each matrix."""

    def order(depth):  # Matrices that share an input share its order.
        return torch.randperm(depth, generator=torch.Generator().manual_seed(0))

    def change(qweight, g_idx, **others):
        shifts, columns = 4 * torch.arange(8)[:, None], order(len(g_idx))
        codes = (qweight[:, None] >> shifts & 15).flatten(0, 1)[columns]
        words = (codes.unflatten(0, (-1, 8)) << shifts).sum(1).int()
        return others | {"qweight": words, "g_idx": g_idx[columns]}

    rules = quantization_config(gptq) | {"desc_act": True}
    meant = load_file(exact / WEIGHTS)
    meant |= {n: t[:, order(t.shape[1])] for n, t in meant.items() if n.endswith("_proj.weight")}
    folder = edited(gptq, to / "quantised", change, quantization_config=rules)
    return folder, with_tensors(exact, to / "exact", meant)
