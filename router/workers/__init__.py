"""The router's connections to the workers, and the client that serves requests through them."""
