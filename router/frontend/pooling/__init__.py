"""A pooling model's requests, from texts to vectors and scores."""
