"""OpenAI's Responses API: its body, its items, its store and its MCP tools."""
