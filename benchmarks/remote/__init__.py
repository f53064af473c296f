"""A first epoch over shards on a server, against the libraries that stream them."""

from __future__ import annotations

import subprocess
import sys

from ..harness import Options


def remote(options: Options) -> None:
    # In a new interpreter, since this one has already loaded what a first epoch must pay for.
    sys.stdout.flush()
    subprocess.run([sys.executable, "-m", __name__, f"--rounds={options.rounds}"], check=True)
