"""Images: their files, transformers' processors, and the vision towers that encode them."""
