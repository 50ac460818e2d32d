"""`model_impl: transformers`: transformers' own modules, run over our paged attention.

Planning (describe.py) builds the model with stand-in weights, traces its attention and probes the
rest. A worker (model.py) loads the real weights, and compares itself with plain transformers.
"""
