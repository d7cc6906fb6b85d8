import sys

from gems_dropout.cli import main

sys.exit(main())
