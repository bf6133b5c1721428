"""Graphs of operators with concrete shapes, and the Model interface that produces them."""
