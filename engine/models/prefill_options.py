"""Turns on the prefill options, which sum in another order than decode does."""

import hashlib

from msgspec.structs import replace

from engine.errors import ConfigError
from engine.models.spec import LayerSpec, MlaSpec, ModelSpec, SsmSpec


def with_prefill_options(spec: ModelSpec, chunked_scan: bool, expand_latents: bool) -> ModelSpec:
    """An option changes the last bits of the caches, so it gives the model another identity."""
    if not (chunked_scan or expand_latents):
        return spec
    latent = [each for each in spec.sublayers if isinstance(each, MlaSpec)]
    if chunked_scan and not any(isinstance(each, SsmSpec) for each in spec.sublayers):
        raise ConfigError("chunked_scan: this model has no layer with a scan. Remove the key")
    if expand_latents and not latent:
        raise ConfigError("expand_latents: this model has no latent attention. Remove the key")
    if expand_latents and any(each.top_k for each in latent):
        raise ConfigError(
            "expand_latents: this model's attention is sparse, so each token reads other latents."
            " Remove the key"
        )

    def with_options(layer: LayerSpec) -> LayerSpec:
        mixer = layer.mixer
        if isinstance(mixer, SsmSpec):
            mixer = replace(mixer, state=replace(mixer.state, is_chunked=chunked_scan))
        elif isinstance(mixer, MlaSpec):
            mixer = replace(mixer, expands_latents=expand_latents)
        return replace(layer, mixer=mixer)

    digest = hashlib.sha256(f"{spec.identity} {chunked_scan} {expand_latents}".encode())
    layers = tuple(map(with_options, spec.layers))
    return replace(spec, layers=layers, identity=digest.hexdigest()[:16])
