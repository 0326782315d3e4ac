"""Checks rustops on a GPU host that has no cargo and no network. See docs/gpu-testing.md."""
