import sys

from proftail.cli.main import main

sys.exit(main())
