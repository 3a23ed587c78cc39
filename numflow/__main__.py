from numflow.cli.main import main

raise SystemExit(main())
