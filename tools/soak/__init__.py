"""Long runs against a real Triton on loopback. `docs/reliability.md` has the figures."""
