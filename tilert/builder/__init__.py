"""`tilert.Graph`, with which users build a network in Python."""
