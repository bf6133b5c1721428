"""Zarr: bare arrays, and OME-Zarr images."""
