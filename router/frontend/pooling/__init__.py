"""A pooling model's requests, from texts to tokens."""
