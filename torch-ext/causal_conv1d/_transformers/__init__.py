"""Fits the convolution into transformers' models, without importing transformers."""

from . import convolution
from .models import use_in

__all__ = ["convolution", "use_in"]
