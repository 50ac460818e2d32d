"""OpenAI's three dialects: completions, chat completions and responses."""
