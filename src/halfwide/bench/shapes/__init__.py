"""`halfwide bench shapes`: looking for cliffs, on shapes far from those of the other benchmarks."""
