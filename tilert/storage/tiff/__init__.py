"""TIFF and BigTIFF files: through tifffile where it can decode them, and else through Pillow."""
