"""`halfwide bench engine`: the plugin in a real vLLM engine."""
