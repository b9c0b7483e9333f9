"""Audits of several batches, and a way to stop them, for the tests of checkpoints and workers."""

import os
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from sapper.auditing.result import ROW_FIELDS
from sapper.threat.tensors import on_host


def stop_after(batches):
    """A `progress` callback that presses Ctrl-C."""
    calls = []

    def progress(done, total):
        calls.append(done)
        if len(calls) > batches:
            raise KeyboardInterrupt

    return progress


def meet(folder):
    """Wait until two processes have come here."""
    folder.mkdir(exist_ok=True)
    (folder / f"pid-{os.getpid()}").touch()
    deadline = time.monotonic() + 90
    while len(list(folder.glob("pid-*"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@dataclass(frozen=True)
class Noise:
    """Random tries, so that any slip in seeding or order shows in the witnesses."""

    runs: ClassVar[list] = []

    def unsupported(self, problem):
        return None

    def run(self, batch, rng):
        self.runs.append(int(batch.rows[0]))
        rows = np.repeat(batch.open_rows(), 4)
        x = batch.x[rows]
        batch.offer(rows, batch.problem.space.snap(x, x + rng.normal(size=x.shape)))


def assert_same(one, other):
    for name in ROW_FIELDS:
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), name)
    np.testing.assert_array_equal(on_host(one.adversarial), on_host(other.adversarial))
    np.testing.assert_equal(one.extras, other.extras)
    pd.testing.assert_frame_equal(one.changes(), other.changes())
    assert (one.notes, one.plan) == (other.notes, other.plan)
