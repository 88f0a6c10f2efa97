"""The `halfwide` command."""
