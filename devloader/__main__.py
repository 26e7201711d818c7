import sys

from devloader.cli import main

sys.exit(main())
