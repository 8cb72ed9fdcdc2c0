"""Saved models and the catalogue of weights."""
