"""`gbdt-fast refit`."""

from pathlib import Path
from typing import Any

from gbdt_fast.cli.console import print_lines
from gbdt_fast.cli.output_files import validate_output_paths
from gbdt_fast.formatting import format_count
from gbdt_fast.model import load


def run_refit(
    arguments: dict[str, Any], model_path: Path, data_paths: list[str], output_path: Path
) -> None:
    """Refit a model file on new rows and save the result. `arguments` go to `Model.refit`."""
    validate_output_paths([output_path], [model_path, *data_paths])
    model = load(model_path).refit(data_paths, **arguments)
    model.save(output_path)
    row_count = format_count(model.predictor.training_summary.row_count, "row")
    print_lines(f"Saved {output_path}: {format_count(model.n_rounds, 'round')} on {row_count}")
