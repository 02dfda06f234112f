import sys

from covey.cli.main import main

sys.exit(main())
