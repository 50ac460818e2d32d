"""The handoff of a KV cache from a prefill worker to a decode worker."""
