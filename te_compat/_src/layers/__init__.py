"""Attention for flax."""
