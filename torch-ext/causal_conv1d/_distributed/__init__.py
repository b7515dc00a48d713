"""Convolutions whose inputs are spread over ranks."""
