"""Runs mmdeploy's SDK on a file's bytes, once for each line of input, and prints the seconds it took.

It runs in an environment with mmdeploy-runtime, whose Python is older than ours.
usage: WORK_DIR PICTURE [decoded]
"""

import json
import sys
import time
from pathlib import Path

import cv2
import mmdeploy_runtime
import numpy as np

folder, file = sys.argv[1], np.fromfile(sys.argv[2], np.uint8)
task = json.loads(Path(folder, "deploy.json").read_text())["task"]
model = getattr(mmdeploy_runtime, task)(folder, "cpu", 0)
decoded = cv2.imdecode(file, cv2.IMREAD_COLOR) if sys.argv[3:] else None
for _ in sys.stdin:
    start = time.perf_counter()
    model(cv2.imdecode(file, cv2.IMREAD_COLOR) if decoded is None else decoded)
    print("seconds", time.perf_counter() - start, flush=True)
