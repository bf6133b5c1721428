"""Recipes in core operators, which the importers and the builder share."""
