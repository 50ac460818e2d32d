"""Turns a request into token ids, and the workers' tokens back into text."""
