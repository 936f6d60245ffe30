"""The `schedd` command for a trial's daemon, which must not outlive the trial."""

import signal
import sys

from schedd.cli import main
from schedd.system.processes import tie_to_parent

tie_to_parent(int(sys.argv.pop(1)), signal.SIGTERM)
main()
