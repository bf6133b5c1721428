"""Kernels in NumPy. They cover every operator and type, and run anywhere."""
