"""Binning, tree growth, prediction and their runtime, independent of data sources and losses."""
