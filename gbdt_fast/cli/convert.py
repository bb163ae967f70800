"""`gbdt-fast export` and `gbdt-fast import`."""

from pathlib import Path
from typing import Any

from gbdt_fast.cli.console import print_lines
from gbdt_fast.cli.output_files import validate_output_paths
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.model import Model, import_model, load

_EXPORTER_BY_SUFFIX = {".onnx": Model.to_onnx, ".txt": Model.to_lightgbm, ".json": Model.to_json}


def run_export(model_path: Path, output_path: Path) -> None:
    """Export a model file in the format that the suffix of `output_path` selects."""
    validate_output_paths([output_path], [model_path])
    export_model = _EXPORTER_BY_SUFFIX.get(output_path.suffix.lower())
    if export_model is None:
        raise InputError(f"--output must end in .onnx, .txt or .json; got {output_path.name!r}")
    export_model(load(model_path), output_path)
    print_lines(f"Wrote {output_path}")


def run_import(input_path: Path, output_path: Path, **options: Any) -> None:
    """Convert a LightGBM or XGBoost file to a model file. `options` are those of `import_model`."""
    validate_output_paths([output_path], [input_path])
    model = import_model(input_path, **options)
    model.save(output_path)
    print_lines(
        f"Saved {output_path}: {model.task}, {format_count(model.n_rounds, 'round')}, "
        f"{format_count(len(model.columns), 'column')}"
    )
