"""A file through a model to a file: layout, scaling, and the steps after the model."""
