"""Command and flag declarations. Implementations are imported lazily, so that help is fast."""

from pathlib import Path
from typing import Annotated

import typer

import gbdt_fast
from gbdt_fast.cli.options import CommandWithLossList, LibraryArguments, add_library_flags
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.setting_types import NON_NEGATIVE_FLOAT, make_scalar_or_list_type
from gbdt_fast.settings import SettingGroup

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Plain assignments, because Typer does not resolve `type` aliases.
DataArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA...",
        help="Data files such as CSV, Parquet or Excel; globs; or - for standard input.",
    ),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
QuietFlag = Annotated[bool, typer.Option("--quiet", "-q", help="Hide the progress display.")]
RoundsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Use only the first N boosting rounds.")
]
ThresholdOption = Annotated[
    float | None,
    typer.Option(
        metavar="X",
        help="The decision threshold: predict the positive class above this probability.",
    ),
]

_add_training_flags = add_library_flags(*SettingGroup, metadata_usages=tuple(MetadataUsage))
_add_prediction_flags = add_library_flags(
    SettingGroup.PARSING, SettingGroup.RUNTIME, metadata_usages=(MetadataUsage.PREDICTION,)
)
_add_evaluation_flags = add_library_flags(
    SettingGroup.PARSING,
    SettingGroup.RUNTIME,
    metadata_usages=(MetadataUsage.PREDICTION, MetadataUsage.EVALUATION),
)


def _make_output_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option("--output", "-o", metavar="FILE", help=help_text)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(gbdt_fast.__version__)
        raise typer.Exit


def _parse_survival_times(arguments: list[str] | None) -> list[float]:
    if not arguments:
        return []
    times = make_scalar_or_list_type(NON_NEGATIVE_FLOAT).parse("times", arguments)
    return times if isinstance(times, list) else [times]


@app.callback()
def _declare_global_options(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Gradient-boosted decision trees for tabular data. Try: gbdt-fast demo"""


@app.command()
def demo(
    rows: Annotated[
        int, typer.Option(min=100, metavar="N", help="The number of training rows to generate.")
    ] = 1_000_000,
) -> None:
    """Train on a synthetic CSV file, and print metrics and timings."""
    from gbdt_fast.cli.demo import run_demo

    run_demo(rows)


@app.command(cls=CommandWithLossList)
@_add_training_flags
def train(
    arguments: LibraryArguments,
    data: DataArgument,
    output: Annotated[
        Path | None,
        _make_output_option(
            "The model file to write. By default model.gbdt, numbered if it exists."
        ),
    ] = None,
    valid: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="The validation set, for early stopping."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an HTML evaluation report.")
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="The Dask scheduler for distributed training. Each file is one partition.",
        ),
    ] = None,
    json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> int:
    """Train a model and save it."""
    from gbdt_fast.cli.train import TrainRequest, run_train

    request = TrainRequest(
        arguments=arguments,
        data_paths=data,
        validation_paths=valid,
        report_path=report,
        scheduler_address=scheduler,
        as_json=json,
        is_quiet=quiet,
    )
    return run_train(request, output)


@app.command()
@add_library_flags(SettingGroup.PARSING, SettingGroup.RUNTIME, metadata_usages=tuple(MetadataUsage))
def refit(
    arguments: LibraryArguments,
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[Path, _make_output_option("The model file to write.")],
) -> None:
    """Train a model's features and boosters on new rows, with no search."""
    from gbdt_fast.cli.refit import run_refit

    run_refit(arguments.to_keywords(), model, data, output)


@app.command()
@_add_prediction_flags
def predict(
    arguments: LibraryArguments,
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[
        Path | None,
        _make_output_option("A CSV, TSV or Parquet file. By default CSV on standard output."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Copy these input columns, such as an ID, to the output."
        ),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Add the raw scores (margins, log-odds).")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the SHAP value of each column.")
    ] = False,
    reasons: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Add reason codes: each row's top N columns by absolute SHAP value.",
        ),
    ] = None,
    leaves: Annotated[
        bool, typer.Option("--leaves", help="Add the leaf index in each tree.")
    ] = False,
    coverage: Annotated[
        float | None,
        typer.Option(
            "--coverage",
            "--interval",
            metavar="X",
            help="Add prediction intervals with this coverage, such as 0.9.",
        ),
    ] = None,
    times: Annotated[
        list[str] | None,
        typer.Option(metavar="X,Y", help="Add the survival probability at each of these times."),
    ] = None,
    rounds: RoundsOption = None,
    threshold: ThresholdOption = None,
    json: Annotated[
        bool, typer.Option("--json", help="Write JSON Lines, one object per row, instead of CSV.")
    ] = False,
) -> None:
    """Write one prediction per input row, in input order."""
    from gbdt_fast.cli.predict import ExtraColumns, run_predict

    extra_columns = ExtraColumns(
        passthrough_columns=keep or [],
        has_raw_scores=raw,
        has_shap_values=explain,
        has_leaf_indices=leaves,
        interval_coverage=coverage,
        survival_times=_parse_survival_times(times),
        n_reasons=reasons,
    )
    options = arguments.to_keywords(rounds=rounds, threshold=threshold)
    run_predict(options, model, data, output, extra_columns, json)


@app.command()
@_add_evaluation_flags
def evaluate(
    arguments: LibraryArguments,
    model: ModelArgument,
    data: DataArgument,
    rounds: RoundsOption = None,
    threshold: ThresholdOption = None,
    json: JsonFlag = False,
) -> None:
    """Compute evaluation metrics on labeled data."""
    from gbdt_fast.cli.evaluate import run_evaluate

    run_evaluate(arguments.to_keywords(rounds=rounds, threshold=threshold), model, data, json)


@app.command(cls=CommandWithLossList)
@_add_training_flags
def cv(
    arguments: LibraryArguments,
    data: DataArgument,
    folds: Annotated[
        str, typer.Option(metavar="N|COLUMN", help="The number of folds, or a column of fold IDs.")
    ] = "5",
    output: Annotated[
        Path | None, _make_output_option("A file to write the out-of-fold predictions to.")
    ] = None,
    json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Run k-fold cross-validation."""
    from gbdt_fast.cli.evaluate import run_cross_validation

    run_cross_validation(
        arguments, data, int(folds) if folds.isdecimal() else folds, output, json, quiet
    )


@app.command()
@_add_evaluation_flags
def report(
    arguments: LibraryArguments,
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[Path, _make_output_option("The HTML file to write.")],
    threshold: ThresholdOption = None,
) -> None:
    """Write an HTML report on a model and labeled or unlabeled data."""
    from gbdt_fast.cli.evaluate import run_report

    run_report(arguments.to_keywords(threshold=threshold), model, data, output)


@app.command()
@add_library_flags(SettingGroup.PARSING, SettingGroup.RUNTIME)
def drift(
    arguments: LibraryArguments,
    model: ModelArgument,
    data: DataArgument,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The drift threshold, for the population stability index (PSI) of each column "
            "and for the shift of the predictions. By default 0.25.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Exclude these columns from drift detection."),
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Detect drift from the training data. Exit with code 3 on drift."""
    from gbdt_fast.cli.evaluate import run_drift

    return run_drift(arguments, model, data, threshold, ignore, json)


@app.command()
@add_library_flags(SettingGroup.COLUMNS, SettingGroup.PARSING)
def inspect(
    arguments: LibraryArguments,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="A model file, or data files.")
    ],
    tree: Annotated[
        int | None,
        typer.Option(metavar="N", help="Print the tree with this zero-based index as rules."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Summarize a model, or the inferred column types of a data file."""
    from gbdt_fast.cli.inspect_model import run_inspect

    run_inspect(arguments, files, tree, json)


@app.command()
def export(
    model: ModelArgument,
    output: Annotated[
        Path,
        _make_output_option(
            "The file to write. Its extension selects the format: .onnx, .txt or .json."
        ),
    ],
) -> None:
    """Export a model to ONNX, LightGBM's text format or JSON."""
    from gbdt_fast.cli.convert import run_export

    run_export(model, output)


@app.command("import")
def import_(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A LightGBM text model, or an XGBoost JSON or UBJSON model."
        ),
    ],
    output: Annotated[Path, _make_output_option("The model file to write.")],
    missing: Annotated[
        float | None,
        typer.Option(metavar="X", help="The sentinel value that XGBoost treated as missing."),
    ] = None,
    categorical_features: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="The columns that LightGBM received as pandas categoricals."
        ),
    ] = None,
) -> None:
    """Import a LightGBM or XGBoost model."""
    from gbdt_fast.cli.convert import run_import

    run_import(file, output, missing=missing, categorical_features=categorical_features)


@app.command()
def warmup() -> None:
    """Precompile and cache all Numba kernels for this CPU.

    Run it while building a Docker image to avoid JIT compilation at startup.
    """
    from gbdt_fast.cli.warmup import run_warmup

    run_warmup()
