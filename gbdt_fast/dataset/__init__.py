"""Schema inference, feature encoding and binning of tables, and the target with its task."""
