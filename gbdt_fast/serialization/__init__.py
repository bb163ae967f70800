"""The model file, export to ONNX, LightGBM and JSON, and import from LightGBM and XGBoost."""
