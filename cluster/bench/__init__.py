"""`cluster bench`: measures OpenAI-compatible servers. `command.run_bench` is the outline."""
