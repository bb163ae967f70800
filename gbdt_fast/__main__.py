"""`python -m gbdt_fast` is the `gbdt-fast` command."""

from gbdt_fast.cli.main import main

main()
