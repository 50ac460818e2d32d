"""Chat templates: what one can do, and how a chat is fitted to it."""
