"""Packs dist/ for users: the tarball, the wheel, and the licences that go in both."""
