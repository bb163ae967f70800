"""Read files, data frames and arrays as batches of typed columns."""
