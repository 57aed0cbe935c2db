"""Progress bars are drawn on stderr, if that is a terminal."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from reference import checkpoint

PACK = """
import moe_cpu, numpy as np, sys
moe_cpu.Layer.from_pretrained(sys.argv[1], 0)
print("and", file=sys.stderr, flush=True)
it = np.zeros((8, 512, 512), "f")
moe_cpu.Experts(gate=it, up=it, down=it, layout="ENK", hidden_size=512, intermediate_size=512, top_k=2)
"""


def on_a_terminal(*command):
    """What a command prints on stdout, and what it shows on a terminal that is its stderr."""
    screen, terminal = pty.openpty()

    def read():
        shown = b""
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while piece := os.read(screen, 1 << 16):
                shown += piece
        return shown.decode()

    with ThreadPoolExecutor() as pool:
        shown = pool.submit(read)
        try:
            printed = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
        finally:
            os.close(terminal)
    os.close(screen)
    return printed, shown.result()


def test_python_shows_packing(tmp_path):
    checkpoint(tmp_path, hidden=1024, width=512)
    printed, shown = on_a_terminal(sys.executable, "-c", PACK, tmp_path)
    assert not printed and all("packing" in part for part in shown.split("and", 1))
    assert subprocess.run([sys.executable, "-c", PACK, tmp_path], capture_output=True).stderr == b"and\n"


def test_the_command_keeps_its_bars_out_of_the_json(moe, tmp_path):
    checkpoint(tmp_path)
    printed, shown = on_a_terminal(moe, "plan", tmp_path, "--seconds", "0.01", "--json")
    assert json.loads(printed)["fits"] and "sizing" in shown and "timing" in shown
