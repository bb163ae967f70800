"""Conversion between a `TrainingPlan` and its JSON object in the `training` entry of a model file.

A model keeps the JSON object, and decodes and validates it when `Model.refit` is called.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from gbdt_fast.boosting.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from gbdt_fast.boosting.training_plan import BoosterPlan, TrainingPlan
from gbdt_fast.feature_engineering.feature_specs import FITTED_KINDS, FeatureSpec, PipelineSpec
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.integrity import check_integrity, get_field
from gbdt_fast.setting_types import OPEN_UNIT_INTERVAL
from gbdt_fast.settings import SETTING_SPECS, Settings

HYPERPARAMETER_NAMES = [
    field.name for field in dataclasses.fields(Hyperparameters) if field.name in SETTING_SPECS
]


def encode_training_plan(plan: TrainingPlan) -> dict[str, Any]:
    """Return the JSON object of `plan`."""
    return {
        **plan.pipeline._asdict(),
        "features": [feature._asdict() for feature in plan.pipeline.features],
        "boosters": [
            booster._asdict() | {"hyperparameters": _encode_booster(booster.hyperparameters)}
            for booster in plan.boosters
        ],
        "n_rounds": plan.n_rounds,
        "holdout_fraction": plan.holdout_fraction,
        "final_booster": plan.final_booster and _encode_booster(plan.final_booster),
        "calibration_plan": plan.calibration_plan and encode_training_plan(plan.calibration_plan),
    }


def _encode_booster(hyperparameters: Hyperparameters) -> dict[str, Any]:
    return {name: getattr(hyperparameters, name) for name in HYPERPARAMETER_NAMES}


def decode_training_plan(entry: Mapping[str, Any], model: Predictor) -> TrainingPlan:
    """Read and validate a plan for the columns and the task of `model`."""
    trend_column = entry["trend_column"]
    check_integrity(
        trend_column is None or trend_column in range(len(model.schema.columns)),
        f"'trend_column' must be the index of a column; got {trend_column!r}",
    )
    pipeline = PipelineSpec(
        features=tuple(_decode_feature(feature, model) for feature in entry["features"]),
        has_subset_splits=get_field(entry, "has_subset_splits", bool),
        trend_column=None if trend_column is None else int(trend_column),
        excludes_time_feature=get_field(entry, "excludes_time_feature", bool),
    )
    boosters = tuple(
        BoosterPlan(
            _decode_booster(booster["hyperparameters"]),
            get_field(booster, "weight", float),
            get_field(booster, "uses_interactions", bool),
        )
        for booster in entry["boosters"]
    )
    fraction, final_booster = entry["holdout_fraction"], entry["final_booster"]
    check_integrity(
        boosters and all(math.isfinite(booster.weight) for booster in boosters),
        "'boosters' must be a non-empty list with finite weights",
    )
    check_integrity(fraction or not final_booster, "'final_booster' requires 'holdout_fraction'")
    calibration_entry = entry["calibration_plan"]
    return TrainingPlan(
        pipeline,
        boosters,
        get_field(entry, "n_rounds", int),
        OPEN_UNIT_INTERVAL.validate("holdout_fraction", fraction) if fraction else None,
        _decode_booster(final_booster) if final_booster else None,
        decode_training_plan(calibration_entry, model) if calibration_entry else None,
    )


def _decode_booster(entry: Mapping[str, Any]) -> Hyperparameters:
    return DEFAULT_HYPERPARAMETERS.with_user_settings(Settings.from_arguments(entry))


def _decode_feature(entry: Mapping[str, Any], model: Predictor) -> FeatureSpec:
    spec = FeatureSpec(
        kind=get_field(entry, "kind", str),
        sources=tuple(map(int, entry["sources"])),
        output_index=get_field(entry, "output_index", int),
        keys=tuple(entry["keys"]),
        table=tuple(entry["table"]),
    )
    columns = model.schema.get_columns(spec.sources)
    check_integrity(
        min(spec.sources) >= 0
        and 0 <= spec.output_index < model.task.loss.n_outputs
        and (spec.kind in FITTED_KINDS or spec.to_feature().is_compatible(columns)),
        f"a planned feature of kind {spec.kind!r} is incompatible with its source columns",
    )
    return spec
