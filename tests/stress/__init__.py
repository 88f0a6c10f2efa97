"""What holds for every op: docs/guarantees.md."""
