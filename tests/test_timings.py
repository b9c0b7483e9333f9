"""The benchmark of every feature has a case for every feature."""

from everything_cases import AREAS, FRESH
from everything_cases.case import Case, Size, not_run
from everything_cases.inputs import BALL, LOGISTIC, audit, table

import sapper
from sapper.cli.app import app
from sapper.cli.privacy import _TESTS

NAMED = {name.split(".")[0] for cases in AREAS.values() for case in cases for name in case.names}
NO_WORK = {
    *("__version__", "InputError", "Interrupted", "SoundnessError"),
    *("Threat", "PoisonThreat", "Poison", "Sanitizer", "Finding"),
    *(
        "KnowledgeComparison",
        "HardenResult",
        "PoisonResult",
        "SanitizeResult",
        "FederationResult",
        "Episodes",
    ),
    *("MembershipResult", "AttributeResult", "ExtractionResult", "InversionResult", "SpongeResult"),
}


def test_every_exported_name_has_a_case():
    packages = [getattr(sapper, name) for name in dir(sapper) if name not in sapper.__all__]
    exported = {name for home in (sapper, *packages) for name in home.__all__} | {"NetworkClassifier"}
    assert {name for name in NAMED if " " not in name} == exported - NO_WORK
    assert exported >= NO_WORK


def test_every_command_has_a_case():
    commands = {command.callback.__name__ for command in app.registered_commands} - {"privacy", *FRESH}
    commands |= {f"privacy {test}" for test in _TESTS}
    assert {name for name in NAMED if " " in name} == {f"sapper {command}" for command in commands}


def test_only_the_first_dimension_grows():
    assert Case("", lambda size: size, columns=3, rows=7).prepared(10) == Size(columns=30, rows=7)


def test_a_method_that_gets_no_rows_is_found_out():
    call = audit(table(LOGISTIC), BALL, sapper.solvers.LinearSolver(), sapper.attacks.PGD())(Size(rows=10))
    assert not_run(["audit", "harden", "LinearSolver", "PGD"], call) == ["PGD", "harden"]
