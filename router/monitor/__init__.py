"""What an operator sees: Prometheus metrics and the live page."""
