"""LightGBM's model text, with the feature names and categories that a `FeatureEncoder` holds."""

import functools
import json
import re

from gbdt_fast.compat import models
from gbdt_fast.compat.data import FeatureEncoder
from gbdt_fast.errors import InputError
from gbdt_fast.model import Model, import_model
from gbdt_fast.serialization.lightgbm_format import make_default_feature_names

_NAMES_KEY = "feature_names="
_CATEGORIES_KEY = "pandas_categorical:"
_CUSTOM_OBJECTIVE_PATTERN = re.compile(r"^objective=custom\n", re.MULTILINE)


def get_feature_names(encoder: FeatureEncoder) -> list[str]:
    """Return the names as LightGBM stores them, with underscores for whitespace."""
    names = encoder.names or make_default_feature_names(encoder.feature_count)
    return [re.sub(r"\s", "_", name) for name in names]


def format_model(model: Model, encoder: FeatureEncoder, predicts_raw_scores: bool) -> str:
    """Return the text of a model that was trained on the matrices of `encoder`."""
    text = models.write_to_bytes(model.to_lightgbm).decode()
    for codes in json.loads(_read_line(text, _CATEGORIES_KEY)) or ():
        if codes != list(range(len(codes))):
            raise InputError(
                f"category codes as large as {max(codes)} cannot be saved in LightGBM's format; "
                "number the categories from 0, or use a categorical dtype"
            )
    text = _replace_line(text, _NAMES_KEY, " ".join(get_feature_names(encoder)))
    if predicts_raw_scores:  # LightGBM omits the objective if it is a custom one.
        text = re.sub(r"^objective=.*\n", "", text, count=1, flags=re.MULTILINE)
    return _replace_line(text, _CATEGORIES_KEY, json.dumps(encoder.category_lists or None))


def parse_model(text: str) -> tuple[Model, FeatureEncoder, bool]:
    """Return the arguments of `format_model`, for a text from it or from LightGBM."""
    if not (text.startswith("tree") and _read_line(text, "feature_infos=")):
        raise InputError("the model is not in LightGBM's text format")
    names = _read_line(text, _NAMES_KEY).split(" ")
    default_names = make_default_feature_names(len(names))
    # The model takes integer codes, so each code is listed as the category at its own index.
    codes_by_index = {
        index: list(range(max(map(int, info.split(":"))) + 1))
        for index, info in enumerate(_read_line(text, "feature_infos=").split(" "))
        if info[0] not in "[n"
    }
    encoder = FeatureEncoder(
        len(names),
        None if names == default_names else names,
        json.loads(_read_line(text, _CATEGORIES_KEY) or "null") or [],
        list(codes_by_index),
    )
    predicts_raw_scores = _read_line(text, "objective=") in ("", "custom")
    class_count = int(_read_line(text, "num_tree_per_iteration=") or 1)
    if predicts_raw_scores and class_count > 1:
        objective_line = f"objective=multiclass num_class:{class_count}\n"
        text = _CUSTOM_OBJECTIVE_PATTERN.sub("", text).replace("\n", f"\n{objective_line}", 1)
    text = _replace_line(text, _NAMES_KEY, " ".join(default_names))
    text = _replace_line(text, _CATEGORIES_KEY, json.dumps(list(codes_by_index.values())))
    read = functools.partial(import_model, categorical_features=list(codes_by_index) or None)
    return models.read_from_bytes(read, text.encode()), encoder, predicts_raw_scores


def _read_line(text: str, key: str) -> str:
    match = re.search(f"^{key}(.*)$", text, re.MULTILINE)
    return match[1].rstrip("\r") if match else ""


def _replace_line(text: str, key: str, value: str) -> str:
    line = key + value
    text, count = re.subn(f"^{key}.*$", lambda _: line, text, count=1, flags=re.MULTILINE)
    return text if count else f"{text}\n{line}\n"
