"""Kernels, which compute arrays from arrays and know nothing of graphs or workers."""
