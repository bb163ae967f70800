"""Feature binning: finding bin edges, mapping values to uint8 bins, and storing the bins."""
