"""The entry point of `python -m numflow`."""

from numflow.cli.main import main

raise SystemExit(main())
