"""Each module turns one family's quantisation config into Rules. None imports torch."""
