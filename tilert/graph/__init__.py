"""The Graph of values and constants, its subgraphs, and the matching of patterns in it."""
