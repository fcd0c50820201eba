"""Serve the stand-in engine on loopback."""

import argparse
import os
from pathlib import Path

import uvloop

from benchmarks.standin.records import Recorder
from benchmarks.standin.server import serve

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standin", description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--records", type=Path, default=Path(os.devnull), help="file for the times")
    options = parser.parse_args()
    uvloop.run(serve(options.port, Recorder(options.records)))
