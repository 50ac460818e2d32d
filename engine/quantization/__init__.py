"""Quantised weights: from a checkpoint's config, through its tensors, to the four formats.

layouts.py and configs/ work out each matrix's Scheme, without torch. readers.py turns stored
tensors into a QuantizedWeight, and rounding.py makes one of a 16-bit matrix.
"""
