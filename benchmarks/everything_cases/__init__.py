"""The cases that everything.py times, by area."""

from everything_cases import audits, commands, defences, methods, poisons, tasks

AREAS = {
    "Audits": audits.BY_ROWS,
    "Audits of larger problems": audits.BY_SHAPE,
    "Methods": methods.CASES,
    "Results and threats": audits.RESULTS,
    "Tasks, detectors and data": tasks.CASES,
    "Hardening": defences.HARDENING,
    "Poisoning": poisons.POISONING,
    "Sanitizing": defences.SANITIZING,
    "Privacy": poisons.PRIVACY,
    "Commands": commands.CASES,
}
#: Commands without a size, which are timed from the start of the interpreter.
FRESH = ("--help", "demo")
