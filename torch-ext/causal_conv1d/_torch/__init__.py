"""Fits the backends into PyTorch: registered ops, autograd, compilers and transforms."""
