"""The commands and their options. Each imports what it needs when it runs, so that ``--help`` is quick."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sapper._version import __version__
from sapper.cli.terminal import Exit, aside, show, tell
from sapper.errors import InputError, first_line

app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)

Data = Annotated[
    Path,
    Argument(metavar="DATA", help="The rows: .csv, .tsv, .gz, .parquet, .xlsx, .npz, or a folder of images."),
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Leave a column, array or subfolder out. May be repeated."),
]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The decimal mark, . or , where the file is unclear.")
]
Text = Annotated[str | None, Option(metavar="COLUMN", help="The column of raw text, for a model of text.")]
Resize = Annotated[
    str | None, Option(metavar="SIZE", help="Scale and crop a folder's images to 224, say, or 320x240.")
]
Channels = Annotated[
    str | None, Option(metavar="WHERE", help="first or last, for a model that accepts images both ways.")
]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A PyTorch module's weights, as .safetensors.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Where a PyTorch module runs, such as cuda.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="The most rows in one call of a PyTorch module.")]
ThreatFile = Annotated[Path | None, Option(metavar="FILE", help="The threat, as `sapper init` drafts it.")]
Norm = Annotated[str | None, Option(metavar="N", help="l0, l1, l2 or linf, in place of the threat's.")]
Budget = Annotated[str | None, Option(metavar="B", help="Such as 0.1 or 8/255, in place of the threat's.")]
AsJson = Annotated[bool, Option("--json", help="Print the summary as JSON, and nothing else.")]
FailUnder = Annotated[
    float | None,
    Option(metavar="ACCURACY", help="The robust accuracy, from 0 to 1, that must be proved."),
]
TrustPickle = Annotated[
    bool, Option("--trust-pickle", help="Load a pickle or a .pt2 file, which can run any code.")
]
TimeLimit = Annotated[float, Option(metavar="SECONDS", help="Per row; inf sets no limit.")]
Jobs = Annotated[int, Option(metavar="N", help="Workers; -1 uses every core.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster at this address.")]
Classes = Annotated[
    str | None,
    Option(metavar="A,B", help="The model's classes in its order, or a file with one on each line."),
]


@app.callback(invoke_without_command=True)
def sapper(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version.")] = False
) -> None:
    """Find what it costs an adversary to break your model, with examples and proofs.

    Start with `sapper demo`. For your own model, draft a threat with `sapper init`, edit it, and run
    `sapper audit`.
    """
    if version:
        show(f"sapper {__version__}")
        raise typer.Exit(Exit.DONE)
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(Exit.BAD_INPUT)


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the report and its inputs go.")] = Path(
        "sapper-demo"
    ),
) -> Exit:
    """Train a spam filter and audit it."""
    from sapper.cli.demo import run_demo

    return run_demo(out)


@app.command()
def init(
    data: Data,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of true labels.")] = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    text: Text = None,
    resize: Resize = None,
) -> Exit:
    """Print a commented threat file to edit."""
    from sapper.cli.draft import draft_threat
    from sapper.cli.source import Source

    with aside():
        draft, notes = draft_threat(Source(data, label, ignore or (), decimal, text, resize))
    tell(*notes)
    # TOML is UTF-8 whatever the locale, unless the stream takes only text.
    typer.echo(draft.encode() if hasattr(sys.stdout, "buffer") else draft, nl=False)
    return Exit.DONE


@app.command()
def audit(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A .skops file, XGBoost's .json or .ubj, LightGBM's .txt, CatBoost's .cbm, "
            "an .onnx or .pt2 file, a pickle, or module:attribute.",
        ),
    ],
    data: Data,
    label: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of true labels. Default: the model's predictions."),
    ] = None,
    threat: ThreatFile = None,
    norm: Norm = None,
    budget: Budget = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write the report and the witnesses here.")
    ] = None,
    as_json: AsJson = False,
    fail_under: FailUnder = None,
    trust_pickle: TrustPickle = False,
    time_limit: TimeLimit = 1.0,
    seed: Annotated[int, Option(metavar="N", help="Seeds the attacks.")] = 0,
    jobs: Jobs = -1,
    scheduler: Scheduler = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished audit in --out.")] = False,
    no_certify: Annotated[
        bool, Option("--no-certify", help="Skip work that only raises lower bounds.")
    ] = False,
    classes: Classes = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    text: Text = None,
    resize: Resize = None,
    channels: Channels = None,
    weights: Weights = None,
    device: Device = None,
    batch_size: BatchSize = None,
    explain: Annotated[
        bool, Option("--explain", help="Say which methods ran, and why others did not.")
    ] = False,
) -> Exit:
    """Bracket the cost of each row's cheapest evasion.

    Exit status: 0 done or gate proved, 1 gate shown to fail, 2 bad input, 3 gate undecided, 4 a fault,
    130 interrupted.
    """
    from sapper.cli.audit import Output, run_audit
    from sapper.cli.inputs import read_classes, read_threat
    from sapper.cli.model_files import ModelSource
    from sapper.cli.source import Source

    source = Source(data, label, ignore or (), decimal, text, resize, channels)
    return run_audit(
        ModelSource(model, trust_pickle, weights, device),
        source,
        read_threat(threat, norm, budget, source),
        Output(out, as_json, fail_under, explain, spared=() if threat is None else (threat,)),
        classes=read_classes(classes),
        batch_size=batch_size,
        time_limit=time_limit,
        certify=not no_certify,
        n_jobs=jobs,
        seed=seed,
        resume=resume,
        scheduler=scheduler,
    )


@app.command()
def compare(
    before: Annotated[Path, Argument(metavar="BEFORE", help="The --out folder of an audit.")],
    after: Annotated[Path, Argument(metavar="AFTER", help="That of a later one.")],
    budget: Budget = None,
    fail_over: Annotated[
        float | None, Option(metavar="DROP", help="The most robust accuracy to lose, from 0 to 1.")
    ] = None,
    as_json: AsJson = False,
) -> Exit:
    """Show two audits side by side, and gate on a regression.

    The exit status is as for `audit`. The gate passes only if the drop is proved to be no larger.
    """
    from sapper.cli.compare import run_compare
    from sapper.cli.inputs import read_amount

    amount = None if budget is None else read_amount(budget, "--budget")
    return run_compare((before, after), amount, fail_over, as_json)


@app.command()
def harden(
    learner: Annotated[
        str,
        Argument(metavar="LEARNER", help="A model as `audit` takes it, fitted or not. It is trained anew."),
    ],
    data: Data,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of true labels.")] = None,
    threat: ThreatFile = None,
    norm: Norm = None,
    budget: Budget = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the model and the report here.")] = None,
    as_json: AsJson = False,
    fail_under: FailUnder = None,
    trust_pickle: TrustPickle = False,
    max_loss: Annotated[float, Option(metavar="ACCURACY", help="The most clean accuracy to give up.")] = 0.1,
    total_time: Annotated[float, Option(metavar="SECONDS", help="For the run; inf sets no limit.")] = 600.0,
    time_limit: TimeLimit = 1.0,
    epochs: Annotated[int, Option(metavar="N", help="For each training of a PyTorch module.")] = 10,
    seed: Annotated[int, Option(metavar="N", help="Seeds the split, the training and the attacks.")] = 0,
    jobs: Jobs = -1,
    classes: Classes = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    text: Text = None,
    resize: Resize = None,
    channels: Channels = None,
    weights: Weights = None,
    device: Device = None,
    explain: Annotated[bool, Option("--explain", help="List every model that was tried.")] = False,
) -> Exit:
    """Train a model that resists the threat, and audit it before and after.

    The exit status is as for `audit`, and the gate is on the model that is written.
    """
    from sapper.cli.audit import Output
    from sapper.cli.harden import run_harden
    from sapper.cli.inputs import read_classes, read_threat
    from sapper.cli.model_files import ModelSource
    from sapper.cli.source import Source

    source = Source(data, label, ignore or (), decimal, text, resize, channels)
    return run_harden(
        ModelSource(learner, trust_pickle, weights, device),
        source,
        read_threat(threat, norm, budget, source),
        Output(out, as_json, fail_under, explain, spared=() if threat is None else (threat,)),
        classes=read_classes(classes),
        max_loss=max_loss,
        total_time=total_time,
        time_limit=time_limit,
        epochs=epochs,
        n_jobs=jobs,
        seed=seed,
    )


@app.command()
def poison(
    learner: Annotated[str, Argument(metavar="LEARNER", help="As `harden` takes it. It is trained anew.")],
    data: Data,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of true labels.")] = None,
    threat: Annotated[Path | None, Option(metavar="FILE", help="A PoisonThreat, as TOML.")] = None,
    action: Annotated[str | None, Option(metavar="A", help="flip, insert or modify.")] = None,
    budget: Annotated[str | None, Option(metavar="B", help="Rows, or a share such as 0.03.")] = None,
    validation: Annotated[Path | None, Option(metavar="FILE", help="Rows that guide the attack.")] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Rows on which the damage is scored.")] = None,
    victims: Annotated[Path | None, Option(metavar="FILE", help="Rows to get wrongly predicted.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the report and the poison here.")] = None,
    as_json: AsJson = False,
    fail_over: Annotated[float | None, Option(metavar="DAMAGE", help="The most damage to accept.")] = None,
    trust_pickle: TrustPickle = False,
    time_limit: Annotated[float, Option(metavar="SECONDS", help="For the search; inf sets no limit.")] = 30.0,
    seed: Annotated[int, Option(metavar="N", help="Seeds the split, the training and the attacks.")] = 0,
    ignore: Ignore = None,
    decimal: Decimal = None,
    jobs: Jobs = -1,
    scheduler: Scheduler = None,
    explain: Annotated[bool, Option("--explain", help="Say what each method reached.")] = False,
) -> Exit:
    """Measure the harm that bad training data can do to a learner.

    The exit status is as for `audit`. An attack that stays under --fail-over proves nothing, and gives 3.
    """
    from sapper.cli.audit import Output
    from sapper.cli.model_files import ModelSource
    from sapper.cli.poison import read_poison_threat, run_poison
    from sapper.cli.source import Source

    return run_poison(
        ModelSource(learner, trust_pickle),
        Source(data, label, ignore or (), decimal),
        read_poison_threat(threat, action, budget),
        Output(out, as_json, None, explain, spared=() if threat is None else (threat,)),
        {"validation": validation, "test": test, "victims": victims},
        fail_over,
        scheduler,
        n_jobs=jobs,
        time_limit=time_limit,
        seed=seed,
    )


@app.command()
def privacy(
    test: Annotated[
        str, Argument(metavar="TEST", help="membership, attribute, extraction, inversion or sponge.")
    ],
    model: Annotated[str, Argument(metavar="MODEL", help="As `audit` takes it.")],
    data: Data,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of true labels.")] = None,
    others: Annotated[
        Path | None, Option(metavar="FILE", help="Rows that the model was not trained on.")
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The hidden column, for attribute.")] = None,
    shadows: Annotated[
        int | None, Option(metavar="N", help="Shadow models, for membership. Default: 16.")
    ] = None,
    learner: Annotated[
        str | None, Option(metavar="MODEL", help="Trains the shadow models or the copy.")
    ] = None,
    access: Annotated[
        str | None, Option(metavar="A", help="What the adversary sees: scores or labels.")
    ] = None,
    queries: Annotated[
        int | None, Option(metavar="N", help="In all for extraction; per row for membership.")
    ] = None,
    threat: ThreatFile = None,
    norm: Norm = None,
    budget: Budget = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the report and the figures here.")] = None,
    contents: Annotated[
        bool, Option("--contents", help="Show the cells of the rows that the report names.")
    ] = False,
    as_json: AsJson = False,
    fail_over: Annotated[
        float | None, Option(metavar="FIGURE", help="The highest main figure to accept.")
    ] = None,
    trust_pickle: TrustPickle = False,
    seed: Annotated[int, Option(metavar="N", help="Seeds the folds, the training and the attacks.")] = 0,
    jobs: Annotated[
        int | None, Option(metavar="N", help="Workers, for membership. Default: every core.")
    ] = None,
    scheduler: Scheduler = None,
    classes: Classes = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    resize: Resize = None,
    channels: Channels = None,
    weights: Weights = None,
    device: Device = None,
) -> Exit:
    """Measure what a model gives away, or how far inputs can slow it.

    DATA holds the training rows for membership, attribute and inversion, and any rows for the other tests.
    The exit status is as for `poison`.
    """
    from sapper.cli.audit import Output
    from sapper.cli.inputs import read_classes
    from sapper.cli.model_files import ModelSource
    from sapper.cli.privacy import run_privacy
    from sapper.cli.source import Source

    return run_privacy(
        test,
        ModelSource(model, trust_pickle, weights, device),
        Source(data, label, ignore or (), decimal, None, resize, channels),
        Output(out, as_json, spared=() if threat is None else (threat,)),
        (threat, norm, budget),
        fail_over,
        contents,
        scheduler,
        others=others,
        column=column,
        shadows=shadows,
        learner=learner,
        access=access,
        queries=queries,
        classes=read_classes(classes),
        n_jobs=jobs,
        seed=seed,
    )


@app.command()
def sanitize(
    learner: Annotated[str, Argument(metavar="LEARNER", help="As `harden` takes it. It is trained anew.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A table, as `audit` takes it. It is only read.")],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of labels.")] = None,
    contamination: Annotated[float, Option(metavar="SHARE", help="The most of the rows to remove.")] = 0.2,
    trusted: Annotated[Path | None, Option(metavar="FILE", help="Other rows, known to be clean.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the rows, model and report here.")] = None,
    as_json: AsJson = False,
    trust_pickle: TrustPickle = False,
    seed: Annotated[int, Option(metavar="N", help="Seeds the screening and the training.")] = 0,
    ignore: Ignore = None,
    decimal: Decimal = None,
    text: Text = None,
) -> Exit:
    """Part the training rows that look poisoned from the rest, and train on the rest."""
    from sapper.cli.audit import Output
    from sapper.cli.model_files import ModelSource
    from sapper.cli.sanitize import run_sanitize
    from sapper.cli.source import Source

    source = Source(data, label, ignore or (), decimal, text)
    return run_sanitize(
        ModelSource(learner, trust_pickle), source, Output(out, as_json), trusted, contamination, seed
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Only a decided gate gives 1, and only finished work 0."""
    try:
        return int(app(args=arguments, prog_name="sapper", standalone_mode=False))
    except (Exception, SystemExit) as error:
        # Typer's class for a usage error has moved between versions, and its method has not.
        if isinstance(error, InputError) or hasattr(error, "format_message"):
            tell(f"sapper: {getattr(error, 'format_message', error.__str__)()}")
            return Exit.BAD_INPUT
        if isinstance(error.__context__, BrokenPipeError):  # as with `| head`
            return Exit.FAULT
        with suppress(OSError):  # standard error may be closed too
            if os.environ.get("SAPPER_TRACEBACK"):
                tell(*traceback.format_exc().splitlines())
            tell(f"sapper: stopped by a fault ({first_line(error)}); SAPPER_TRACEBACK=1 shows where")
        return Exit.FAULT
