"""`make docs`: the manual's measured figures, from the reports in docs/results. The prose is in templates/."""
