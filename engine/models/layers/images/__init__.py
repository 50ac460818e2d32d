"""What the decoder's layers do for the tokens of images."""
