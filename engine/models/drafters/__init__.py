"""Drafters that have a model: their specs from config files, and their forward passes."""
