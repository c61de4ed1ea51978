import sys

from ebtf.cli import main

sys.exit(main())
