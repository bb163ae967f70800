"""The `gbdt-fast` command-line interface, which wraps `train` and `Model`."""
