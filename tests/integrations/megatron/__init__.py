"""The expert layers under the real megatron-core: `make test-megatron`."""
