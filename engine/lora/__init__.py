"""LoRA adapters: PEFT's files, the matrices that they may change, and their slots on a device."""
