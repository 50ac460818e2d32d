"""The parts of `make gpu-check` that compare each family's tokens with transformers."""

import sys
from types import SimpleNamespace

import pytest

from engine.backends.cpu.ops import CpuOps
from engine.models.layers.images.inputs import ImageInputs
from engine.models.native_config import ARCHITECTURES
from gpucheck import images, tokens
from gpucheck.machine import without_needless_warm_ups


def test_it_has_a_model_of_every_architecture():
    names = (*tokens.families(), *images.FAMILIES)
    checked = {ARCHITECTURES[name.removesuffix("_text")].describe for name in names}
    assert [name for name, each in ARCHITECTURES.items() if each.describe not in checked] == []


def test_a_rehearsal_passes():
    with without_needless_warm_ups():
        result = tokens.check_tokens(slice(None))
    assert result == {
        "passed": True,
        "families": ["llama"],
        "failures": {},
    }


def test_a_faulty_kernel_fails_it(monkeypatch):
    arguments = "qwen3_next", {}, "cpu", 12, (1, 17, 70)
    tokens.compare_family(*arguments)
    monkeypatch.setattr(CpuOps, "sigmoid_gate", lambda *_: None)
    with pytest.raises(AssertionError, match="and transformers would choose"):
        tokens.compare_family(*arguments)


def test_a_rehearsal_with_an_image_passes():
    with without_needless_warm_ups():
        assert images.check_images() == {"passed": True, "families": ["qwen3_vl"], "failures": {}}


@pytest.mark.parametrize("name", images.FAMILIES)
def test_images_pass_on_the_cpu_and_fail_without_their_features(monkeypatch, name):
    images.compare_family(name, "cpu", 12, (56, 40))
    monkeypatch.setattr(ImageInputs, "embed", lambda *_: None)
    with pytest.raises(AssertionError, match="and transformers would choose"):
        images.compare_family(name, "cpu", 12, (56, 40))


def test_with_an_old_transformers_it_is_skipped_and_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="5.9.0.dev0"))
    reason = tokens.check_tokens(slice(None))["skipped"]
    assert "5.9.0.dev0 is too old. Run `pip install 'transformers>=" in reason
