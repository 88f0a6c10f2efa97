"""When a module with a fused optimizer updates its tables. `tables.py` decides, from what the other files notice."""
