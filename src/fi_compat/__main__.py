import sys

from fi_compat.cli import main

sys.exit(main())
