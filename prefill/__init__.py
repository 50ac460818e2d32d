"""The prefill worker: it reads prompts and hands their KV cache over."""
