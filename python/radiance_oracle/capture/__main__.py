"""Runs the capture command from a source tree or a zipapp, where radiance_oracle is not installed."""

import importlib
import os
import sys

if __name__ == "__main__":
    if os.path.isdir(sys.path[0]):
        sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))
    sys.exit(importlib.import_module("capture").main())
