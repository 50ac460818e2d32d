"""What happens to logits around sampling: processors, grammars and logprobs."""
