"""What a bundle holds, beside the parts of the repository that it mirrors."""

from pathlib import Path

TESTS = Path("programs/ops")
TIMER = Path("programs/time_deform_conv")
SITE = Path("site")
MODELS = Path("models")
DBNETPP = Path("dbnetpp")
