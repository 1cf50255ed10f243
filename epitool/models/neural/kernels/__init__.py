"""Fused CPU and GPU implementations of the layers."""
