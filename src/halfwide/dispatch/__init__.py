"""Choosing a route for a call, remembering the choice, and saying why."""
