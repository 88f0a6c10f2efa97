"""Programs for developing halfwide. None is in the wheel."""
