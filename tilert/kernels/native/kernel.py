class Kernel:
    """A generated kernel."""
