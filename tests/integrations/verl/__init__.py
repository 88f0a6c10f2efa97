"""The verl integration, under the real verl."""
