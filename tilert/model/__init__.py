"""The Model interface, its wrappers, the checks of inputs, and the search for sizes."""
