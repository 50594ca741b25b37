"""Measures models on labelled captures. Nothing here feeds back into a model."""
