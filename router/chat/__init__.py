"""Chats: from messages and tools to a prompt, and from the answer's text to its parts."""
