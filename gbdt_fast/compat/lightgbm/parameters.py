"""LightGBM's parameter names and defaults, and their translation to tree settings."""

from collections.abc import Mapping
from typing import Any

from gbdt_fast.compat.data import FeatureEncoder
from gbdt_fast.compat.parameters import (
    ANY_INTEGER,
    make_fraction,
    parse_list,
    read_number,
    read_settings,
    resolve_aliases,
    validate_supported,
    warn_about_unknown,
)
from gbdt_fast.engine.arrays import derive_seed
from gbdt_fast.errors import InputError
from gbdt_fast.setting_types import POSITIVE_FRACTION, make_float_type, make_integer_type

_ANY_FLOAT = make_float_type("in any range", lambda _: True)

_ALIASES = {
    "objective": "app loss application objective_type",
    "boosting": "boost boosting_type",
    "num_iterations": "n_iter nrounds max_iter num_tree num_round num_trees num_rounds "
    "n_estimators num_iteration num_boost_round",
    "learning_rate": "eta shrinkage_rate",
    "num_leaves": "max_leaf num_leaf max_leaves max_leaf_nodes",
    "num_threads": "n_jobs nthread nthreads num_thread",
    "seed": "random_seed random_state",
    "min_data_in_leaf": "min_data min_samples_leaf min_child_samples min_data_per_leaf",
    "min_sum_hessian_in_leaf": "min_hessian min_sum_hessian min_child_weight "
    "min_sum_hessian_per_leaf",
    "bagging_fraction": "bagging sub_row subsample",
    "pos_bagging_fraction": "pos_bagging pos_sub_row pos_subsample",
    "neg_bagging_fraction": "neg_bagging neg_sub_row neg_subsample",
    "bagging_freq": "subsample_freq",
    "bagging_seed": "bagging_fraction_seed",
    "feature_fraction": "sub_feature colsample_bytree",
    "feature_fraction_bynode": "colsample_bynode sub_feature_bynode",
    "extra_trees": "extra_tree",
    "early_stopping_round": "early_stopping n_iter_no_change early_stopping_rounds",
    "max_delta_step": "max_leaf_output max_tree_output",
    "lambda_l1": "reg_alpha l1_regularization",
    "lambda_l2": "lambda reg_lambda l2_regularization",
    "min_gain_to_split": "min_split_gain",
    "monotone_constraints": "mc monotonic_cst monotone_constraint",
    "monotone_constraints_method": "mc_method monotone_constraining_method",
    "monotone_penalty": "mc_penalty ms_penalty monotone_splits_penalty",
    "feature_contri": "fc fp feature_contrib feature_penalty",
    "forcedsplits_filename": "fs forced_splits forced_splits_file forced_splits_filename",
    "verbosity": "verbose",
    "linear_tree": "linear_trees",
    "max_bin": "max_bins",
    "bin_construct_sample_cnt": "subsample_for_bin",
    "categorical_feature": "cat_column cat_feature categorical_column categorical_features",
    "ignore_column": "blacklist ignore_feature",
    "num_class": "num_classes",
    "is_unbalance": "unbalance unbalanced_sets",
    "metric": "metrics metric_types",
    "eval_at": "map_at ndcg_at map_eval_at ndcg_eval_at",
    "num_machines": "num_machine",
}

DEFAULTS: dict[str, Any] = {
    "objective": "regression",
    "learning_rate": 0.1,
    "num_leaves": 31,
    "max_depth": -1,
    "num_threads": 0,
    "min_data_in_leaf": 20,
    "min_sum_hessian_in_leaf": 1e-3,
    "bagging_fraction": 1.0,
    "bagging_freq": 0,
    "feature_fraction": 1.0,
    "feature_fraction_bynode": 1.0,
    "extra_trees": False,
    "max_delta_step": 0.0,
    "lambda_l1": 0.0,
    "lambda_l2": 0.0,
    "min_gain_to_split": 0.0,
    "monotone_constraints": (),
    "interaction_constraints": (),
    "max_bin": 255,
    "bin_construct_sample_cnt": 200_000,
    "seed": 0,
    "bagging_seed": 0,
    "feature_fraction_seed": 0,
    "extra_seed": 0,
    "num_class": 1,
    "is_unbalance": False,
    "scale_pos_weight": 1.0,
    "boost_from_average": True,
    "alpha": 0.9,
    "fair_c": 1.0,
    "poisson_max_delta_step": 0.7,
    "tweedie_variance_power": 1.5,
    "lambdarank_truncation_level": 30,
    "eval_at": (1, 2, 3, 4, 5),
    "early_stopping_round": 0,
    "early_stopping_min_delta": 0.0,
    "first_metric_only": False,
    "verbosity": 1,
}
"""The parameters that are translated. The seeds are only inputs to our single seed."""

_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "boosting": ("gbdt", "gbrt"),
    "data_sample_strategy": ("bagging",),
    "linear_tree": (False,),
    "path_smooth": (0,),
    "min_data_in_bin": (3, 1),
    "use_missing": (True,),
    "zero_as_missing": (False,),
    "use_quantized_grad": (False,),
    "reg_sqrt": (False,),
    "sigmoid": (1,),
    "lambdarank_norm": (True,),
    "multi_error_top_k": (1,),
    "cegb_penalty_split": (0,),
    "num_machines": (1,),
    **dict.fromkeys(
        (
            "cegb_penalty_feature_lazy",
            "cegb_penalty_feature_coupled",
            "feature_contri",
            "forcedsplits_filename",
            "forcedbins_filename",
            "max_bin_by_feature",
            "label_gain",
            "ignore_column",
        ),
        (),
    ),
}
# The next three groups have an effect only with categorical features, bagging or constraints.
_SUPPORTED_CATEGORICAL_VALUES = {
    "cat_l2": (10,),
    "cat_smooth": (10,),
    "max_cat_threshold": (32,),
    "max_cat_to_onehot": (4,),
    "min_data_per_group": (100,),
}
_SUPPORTED_BAGGING_VALUES = {
    "pos_bagging_fraction": (1,),
    "neg_bagging_fraction": (1,),
    "bagging_by_query": (False,),
}
_SUPPORTED_MONOTONE_VALUES = {"monotone_constraints_method": ("basic",), "monotone_penalty": (0,)}

_NO_EFFECT_NAMES = """
    task task_type device device_type gpu_platform_id gpu_device_id gpu_device_id_list gpu_use_dp
    num_gpu deterministic force_col_wise force_row_wise histogram_pool_size hist_pool_size
    tree_learner tree tree_type tree_learner_type top_k topk machines nodes workers time_out
    local_listen_port local_port port machine_list_filename pre_partition is_enable_sparse sparse
    is_sparse enable_sparse enable_bundle bundle is_enable_bundle feature_pre_filter two_round
    two_round_loading use_two_round_loading header has_header precise_float_parser save_binary
    is_save_binary is_save_binary_file snapshot_freq save_period metric_freq output_freq
    is_provide_training_metric train_metric training_metric is_training_metric
    saved_feature_importance_type data_random_seed data_seed objective_seed drop_seed drop_rate
    rate_drop max_drop skip_drop xgboost_dart_mode uniform_drop top_rate other_rate linear_lambda
    cegb_tradeoff refit_decay_rate num_grad_quant_bins quant_train_renew_leaf stochastic_rounding
    auc_mu_weights lambdarank_position_bias_regularization predict_disable_shape_check
""".split()  # noqa: SIM905
"""They concern hardware, files or logging, or only a mode that is rejected above."""

_KNOWN_NAMES = {
    *_ALIASES,
    *DEFAULTS,
    *_SUPPORTED_VALUES,
    *_SUPPORTED_CATEGORICAL_VALUES,
    *_SUPPORTED_BAGGING_VALUES,
    *_SUPPORTED_MONOTONE_VALUES,
    *_NO_EFFECT_NAMES,
}
_BOOLEAN_STRINGS = {"true": True, "+": True, "false": False, "-": False}


def normalize_parameters(*sources: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge parameters under their main names. A later source overrides an earlier one."""
    parameters: dict[str, Any] = {}
    for source in sources:
        parameters |= resolve_aliases(source or {}, _ALIASES)
    return {
        name: _BOOLEAN_STRINGS.get(value.lower(), value) if isinstance(value, str) else value
        for name, value in parameters.items()
    }


def warn_about_unknown_parameters(parameters: Mapping[str, Any]) -> None:
    """Warn about the names that LightGBM does not have, unless `verbosity` is negative."""
    if int(parameters.get("verbosity", 1)) >= 0:
        warn_about_unknown(parameters, _KNOWN_NAMES)


def translate_tree_settings(
    parameters: Mapping[str, Any], encoder: FeatureEncoder, row_count: int
) -> dict[str, Any]:
    """Return all settings but the objective's, in LightGBM's units. `parameters` has defaults."""
    _validate_parameters(parameters, encoder, row_count)
    settings = read_settings(
        parameters,
        {
            "learning_rate": "learning_rate",
            "max_leaves": "num_leaves",
            "min_child_weight": "min_sum_hessian_in_leaf",
            "l1_regularization": "lambda_l1",
            "l2_regularization": "lambda_l2",
            "min_split_gain": "min_gain_to_split",
            "subsample": "bagging_fraction",
            "max_features": "feature_fraction_bynode",
            "max_bins": "max_bin",
        },
    )
    max_depth = read_number(parameters, "max_depth", ANY_INTEGER)
    thread_count = read_number(parameters, "num_threads", ANY_INTEGER)
    seed_names = ("seed", "bagging_seed", "feature_fraction_seed", "extra_seed")
    tree_fraction = read_number(parameters, "feature_fraction", POSITIVE_FRACTION)
    feature_count = encoder.feature_count
    return settings | {
        "max_depth": max_depth if max_depth > 0 else settings["max_leaves"],
        "min_samples_leaf": read_number(parameters, "min_data_in_leaf", make_integer_type(0)) or 1,
        "max_delta_step": max(0.0, read_number(parameters, "max_delta_step", _ANY_FLOAT)),
        "subsample": settings["subsample"] if _is_bagging_enabled(parameters) else 1.0,
        "sampling": "uniform",
        "max_features_per_tree": make_fraction(
            max(int(tree_fraction * feature_count + 0.5), min(2, feature_count)), feature_count
        ),
        "random_thresholds": bool(parameters["extra_trees"]),
        "n_jobs": thread_count if thread_count > 0 else None,
        "random_state": derive_seed(
            *(read_number(parameters, name, ANY_INTEGER) for name in seed_names)
        ),
        **_translate_constraints(parameters, feature_count),
    }


def _is_bagging_enabled(parameters: Mapping[str, Any]) -> bool:
    return bool(read_number(parameters, "bagging_freq", ANY_INTEGER) > 0)


def _validate_parameters(
    parameters: Mapping[str, Any], encoder: FeatureEncoder, row_count: int
) -> None:
    validate_supported(parameters, _SUPPORTED_VALUES)
    if encoder.categorical_indices:
        validate_supported(parameters, _SUPPORTED_CATEGORICAL_VALUES)
    if _is_bagging_enabled(parameters):
        validate_supported(parameters, _SUPPORTED_BAGGING_VALUES)
    if any(parse_list(parameters["monotone_constraints"])):
        validate_supported(parameters, _SUPPORTED_MONOTONE_VALUES)
    if int(parameters["bin_construct_sample_cnt"]) < row_count:
        validate_supported(parameters, {"bin_construct_sample_cnt": (200_000,)})


def _translate_constraints(parameters: Mapping[str, Any], feature_count: int) -> dict[str, Any]:
    signs = parse_list(parameters["monotone_constraints"])
    if signs and len(signs) != feature_count:
        raise InputError(
            f"`monotone_constraints` needs an entry for each of the {feature_count} features; "
            f"got {len(signs)}"
        )
    groups = list(map(list, parse_list(parameters["interaction_constraints"])))
    # LightGBM never splits on a feature that is in no group. We would make those one more group.
    if groups and (unlisted := set(range(feature_count)).difference(*groups)):
        raise InputError(
            f"`interaction_constraints` must list every feature; add {sorted(unlisted)} to a "
            "group, or remove those columns from the data"
        )
    return {
        "monotone_constraints": {index: sign for index, sign in enumerate(signs) if sign} or None,
        "interaction_constraints": groups or None,
    }
