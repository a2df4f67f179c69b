"""Plays segments as CUDA graphs."""
