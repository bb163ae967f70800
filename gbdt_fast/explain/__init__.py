"""Model explanation by input column: SHAP values, feature importance and partial dependence."""
