import sys

from ddpguard._cli.main import main

sys.exit(main())
