"""Arrays in, arrays out. A kernel knows nothing of graphs or workers."""
