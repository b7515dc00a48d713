"""Fits the convolution into transformers' models, without importing transformers."""

from . import convolution as convolution
