"""A table whose column name and category must be escaped in HTML and in Matplotlib labels."""

import polars as pl

from tests.tables import make_customers

MARKUP_NAME = "<script>alert('价格')</script> $\\x$"
MARKUP_TABLE = (
    make_customers()
    .rename({"bill": MARKUP_NAME})
    .with_columns(pl.col("plan").replace("One year", "<img src=x> $\\y$"))
)
