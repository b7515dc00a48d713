"""Fits the convolution into transformers' models, without importing transformers."""

from . import convolution
from .mapping import register
from .models import use_in

__all__ = ["convolution", "register", "use_in"]
