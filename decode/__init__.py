"""The decode worker: it receives KV caches and writes answers."""
