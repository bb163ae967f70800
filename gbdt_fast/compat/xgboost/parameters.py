"""XGBoost's parameter names and defaults, and their translation to tree settings."""

from collections.abc import Mapping
from typing import Any

from gbdt_fast.compat.data import FeatureEncoder
from gbdt_fast.compat.parameters import (
    ANY_INTEGER,
    MAX_LEAVES,
    make_fraction,
    make_unsupported_error,
    parse_list,
    read_number,
    read_settings,
    resolve_aliases,
    validate_supported,
    warn_about_unknown,
)
from gbdt_fast.engine.arrays import derive_seed
from gbdt_fast.errors import InputError
from gbdt_fast.setting_types import (
    NON_NEGATIVE_FLOAT,
    POSITIVE_FRACTION,
    make_choice_type,
    make_integer_type,
)

_ALIASES = {
    "learning_rate": "eta",
    "gamma": "min_split_loss",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "n_jobs": "nthread",
    "random_state": "seed",
}

DEFAULTS: dict[str, Any] = {
    "objective": "reg:squarederror",
    "learning_rate": 0.3,
    "max_depth": 6,
    "max_leaves": 0,
    "grow_policy": "depthwise",
    "min_child_weight": 1.0,
    "gamma": 0.0,
    "reg_lambda": 1.0,
    "reg_alpha": 0.0,
    "subsample": 1.0,
    "sampling_method": "uniform",
    "colsample_bytree": 1.0,
    "colsample_bynode": 1.0,
    "max_bin": 256,
    "monotone_constraints": (),
    "interaction_constraints": (),
    "n_jobs": 0,
    "random_state": 0,
    "scale_pos_weight": 1.0,
    "num_class": 0,
    "huber_slope": 1.0,
    "tweedie_variance_power": 1.5,
    "lambdarank_num_pair_per_sample": 32,
    "disable_default_eval_metric": False,
    "verbosity": 1,
}

_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "booster": ("gbtree",),
    "tree_method": ("hist", "auto"),
    "process_type": ("default",),
    "updater": ("grow_quantile_histmaker",),
    "colsample_bylevel": (1,),
    "num_parallel_tree": (1,),
    "multi_strategy": ("one_output_per_tree",),
    "boost_from_average": (True,),
    "rate_drop": (0,),
    "one_drop": (False,),
    "lambdarank_pair_method": ("topk",),
    "lambdarank_unbiased": (False,),
    "lambdarank_normalization": (True,),
    "lambdarank_score_normalization": (True,),
    "ndcg_exp_gain": (True,),
    "feature_weights": (),
}
_SUPPORTED_CATEGORICAL_VALUES = {"max_cat_to_onehot": (4,), "max_cat_threshold": (64,)}

_KNOWN_NAMES = {
    *DEFAULTS,
    *_SUPPORTED_VALUES,
    *_SUPPORTED_CATEGORICAL_VALUES,
    # These are translated, and their defaults depend on the objective.
    *("base_score", "eval_metric", "max_delta_step", "quantile_alpha"),
    # These concern hardware or logging, or only a mode that is rejected above.
    *("device", "validate_parameters", "max_cached_hist_node", "seed_per_iteration"),
    *("refresh_leaf", "sample_type", "normalize_type", "skip_drop", "lambdarank_bias_norm"),
}


def normalize_parameters(parameters: Any) -> dict[str, Any]:
    """Return a dict or a list of pairs as a dict under the main names, without None values."""
    if not isinstance(parameters, Mapping):
        pairs = list(parameters or ())
        metrics = [value for name, value in pairs if name == "eval_metric"]
        parameters = dict(pairs) | {"eval_metric": metrics or None}
    return resolve_aliases(parameters, _ALIASES)


def warn_about_unknown_parameters(parameters: Mapping[str, Any]) -> None:
    """Warn about the names that XGBoost does not have, unless `verbosity` is 0."""
    if int(parameters.get("verbosity", 1)) > 0:
        warn_about_unknown(parameters, _KNOWN_NAMES)


def translate_tree_settings(
    parameters: Mapping[str, Any], encoder: FeatureEncoder
) -> dict[str, Any]:
    """Return all settings but the objective's, in XGBoost's units. `parameters` has defaults.

    XGBoost's paper halves the gain, but its code compares `gamma` with the same gain as ours.
    """
    validate_supported(parameters, _SUPPORTED_VALUES)
    if encoder.categorical_indices:
        validate_supported(parameters, _SUPPORTED_CATEGORICAL_VALUES)
    default_step = 0.7 if parameters["objective"] == "count:poisson" else 0.0
    parameters = {"max_delta_step": default_step, **parameters}
    settings = read_settings(
        parameters,
        {
            "learning_rate": "learning_rate",
            "min_child_weight": "min_child_weight",
            "l1_regularization": "reg_alpha",
            "l2_regularization": "reg_lambda",
            "min_split_gain": "gamma",
            "subsample": "subsample",
            "max_features": "colsample_bynode",
        },
    )
    sampling_type = make_choice_type("uniform", "gradient_based")
    sampling = sampling_type.validate("sampling_method", parameters["sampling_method"])
    tree_fraction = read_number(parameters, "colsample_bytree", POSITIVE_FRACTION)
    tree_feature_count = int(round(tree_fraction * encoder.feature_count, 6))
    thread_count = read_number(parameters, "n_jobs", ANY_INTEGER)
    return settings | {
        "min_samples_leaf": 1,
        "max_delta_step": read_number(parameters, "max_delta_step", NON_NEGATIVE_FLOAT),
        "sampling": sampling.removesuffix("_based"),
        "max_features_per_tree": make_fraction(tree_feature_count, encoder.feature_count),
        "max_bins": min(255, read_number(parameters, "max_bin", make_integer_type(2, 256))),
        "n_jobs": thread_count if thread_count > 0 else None,
        "random_state": derive_seed(read_number(parameters, "random_state", ANY_INTEGER)),
        **_translate_tree_size(parameters),
        **_translate_constraints(parameters, encoder),
    }


def _translate_tree_size(parameters: Mapping[str, Any]) -> dict[str, int]:
    """Depth-wise and leaf-wise growth give the same tree unless the leaf limit is reached."""
    max_depth = read_number(parameters, "max_depth", make_integer_type(0)) or MAX_LEAVES
    max_leaves = read_number(parameters, "max_leaves", make_integer_type(0, MAX_LEAVES))
    leaves_by_depth = 1 << min(max_depth, MAX_LEAVES.bit_length() - 1)
    policy = make_choice_type("depthwise", "lossguide").validate(
        "grow_policy", parameters["grow_policy"]
    )
    if policy == "depthwise" and 0 < max_leaves < leaves_by_depth:
        remedy = "it needs `grow_policy`='lossguide' unless it is at least 2 ** `max_depth`"
        raise make_unsupported_error("max_leaves", max_leaves, remedy)
    return {"max_depth": max_depth, "max_leaves": max_leaves or leaves_by_depth}


def _translate_constraints(
    parameters: Mapping[str, Any], encoder: FeatureEncoder
) -> dict[str, Any]:
    def get_index(feature: str | int) -> int:
        if isinstance(feature, str) and feature not in (encoder.names or ()):
            raise InputError(f"a constraint names {feature!r}, which is not a feature")
        return (encoder.names or []).index(feature) if isinstance(feature, str) else feature

    signs = parameters["monotone_constraints"]
    sign_items = signs.items() if isinstance(signs, Mapping) else enumerate(parse_list(signs))
    sign_by_index = {get_index(feature): sign for feature, sign in sign_items if sign}
    groups = [
        list(map(get_index, group)) for group in parse_list(parameters["interaction_constraints"])
    ]
    if groups:  # A feature that is in no group interacts with no other.
        groups += [[index] for index in set(range(encoder.feature_count)).difference(*groups)]
    return {
        "monotone_constraints": sign_by_index or None,
        "interaction_constraints": groups or None,
    }
