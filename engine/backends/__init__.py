"""Backends: the kernels and the device runtime that models run on. Start at base.py."""
