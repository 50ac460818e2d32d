"""The kernels that a model runs on."""
