from fasttx.cli import main

raise SystemExit(main())
