"""Tables in host memory, and the cache of their rows on the device."""
