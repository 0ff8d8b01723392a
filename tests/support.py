"""Small inputs that several test files make."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import workbench as wb

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
TINY = {"widths": (8, 8, 16), "channels": 16, "batch": (4, 2), "frames": (4, 6)}
AWKWARD_NAMES = ["<b>bold</b>", 'say "hi" & $x$', "=1+1", "50%_a#"]


def make_gaussian_embeddings(subject_count, take_count=6, *, noise=0.6, size=24, seed=0, scale=1.0, **labels):
    """Each seed gives other subjects, with other names."""
    rng = np.random.default_rng(seed)
    centres = np.repeat(rng.normal(size=(subject_count, size)), take_count, 0)
    values = centres + noise * rng.normal(size=centres.shape)
    subjects = np.repeat([f"{seed}-{index}" for index in range(subject_count)], take_count)
    return wb.embeddings(scale * values, subject=subjects, take=np.tile(np.arange(take_count), subject_count), **labels)


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(np.asarray(expected)))


def run_python(*arguments, check=True, **options):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def run_two_processes(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_python(
        "-m", "torch.distributed.run", *launch, *arguments, cwd=ROOT, env=os.environ | loopback, timeout=300
    )


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
