"""Time every public feature at a small size, and at ten and a hundred times that.

    python benchmarks/everything.py [--cap SECONDS] [PATTERN]

The cases are in everything_cases/. Only a case's call is timed, in a forked process, on one thread. It needs Linux.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from multiprocessing import get_context
from pathlib import Path

os.environ.update(LOKY_MAX_CPU_COUNT="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # before NumPy loads

from common import print_row
from everything_cases import AREAS, FRESH
from everything_cases.case import not_run


@contextlib.contextmanager
def quietly():
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.chdir("."):
        yield


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def cpu_seconds(who=resource.RUSAGE_SELF):
    """Unlike `time.process_time`, this keeps its resolution while the cap's timer runs."""
    return sum(resource.getrusage(who)[:2])


def measure(case, factor, cap, pipe):
    """Send the call's CPU seconds, and the megabytes that it added at its peak. The cap ends the process."""
    with quietly():
        call = case.prepared(factor)
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory, unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        signal.setitimer(signal.ITIMER_PROF, cap)
        before, started = megabytes("VmRSS"), cpu_seconds()
        call()
    pipe.send((cpu_seconds() - started, megabytes("VmHWM") - before))


def cells(case, cap):
    """The time and memory at each size, and the growth in time over the last step."""
    try:  # this also loads the modules and compiled loops, which the forks inherit
        with quietly():
            if idle := not_run(case.names, case.prepared(1)):
                raise RuntimeError(f"{case.title} does not run {', '.join(idle)}")
    except Exception:
        traceback.print_exc()
        return ["failed"]
    gc.freeze()  # a collection in a fork would copy every page that holds an object
    context, seconds, shown = get_context("fork"), [], []
    for factor in (1, 10, 100) if case.size else (1,):
        receiver, sender = context.Pipe()
        child = context.Process(target=measure, args=(case, factor, cap, sender))
        child.start()
        child.join()
        if child.exitcode:
            return [*shown, "over" if child.exitcode == -signal.SIGPROF else "failed"]
        spent, peak = receiver.recv()
        seconds.append(spent)
        shown.append(f"{spent:.3f} s, {peak:.0f} MB")
    return [*shown, f"{seconds[2] / seconds[1]:.1f}x"] if case.size else shown


def start_up(argument):
    """The CPU seconds of a command in a fresh interpreter."""
    before = cpu_seconds(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "sapper", argument], check=True, capture_output=True)
    return cpu_seconds(resource.RUSAGE_CHILDREN) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for the cases, as 'area: title; size'"
    )
    parser.add_argument("--cap", type=float, default=8, help="the most CPU seconds for one call")
    options, failed = parser.parse_args(), False
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for area, cases in AREAS.items():
            if chosen := [c for c in cases if re.search(options.pattern, f"{area}: {c.title}; {c.shown}")]:
                print(f"\n## {area}\n")
                print_row(["Case", "Size", "1x", "10x", "100x", "Growth"], head=True)
            for case in chosen:
                found = cells(case, options.cap)
                failed |= "failed" in found
                print_row([case.title, case.shown, *found, *[""] * (4 - len(found))])
        if chosen := [
            name for name in FRESH if re.search(options.pattern, f"A fresh process: `sapper {name}`")
        ]:
            print("\n## A fresh process\n")
            print_row(["Command", "Time"], head=True)
        for name in chosen:
            print_row([f"`sapper {name}`", f"{start_up(name):.2f} s"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
