"""What each operator means: its shape rule, footprint, grain, cost and kernels."""
