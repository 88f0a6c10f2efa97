"""Embedding bags, on each route."""
