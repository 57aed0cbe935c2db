"""The llama.cpp under test, and programs that run on it."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

TESTS = Path(__file__).parent
# It has the host's `lib` and `include`.
PREFIX = Path(os.environ["MOE_LLAMA_PREFIX"])
MOE = os.environ["MOE_COMMAND"]
EXEC = [MOE, "exec"]
PLUGIN = subprocess.check_output([MOE, "exec", "--print-plugin"], text=True).removesuffix("\n")

# The tests that call ggml in this process run once in each precision, since the plug-in reads its own only once.
PRECISION = os.environ.get("MOE_TEST_PRECISION", "accurate")
BUDGET = {"accurate": 5e-3, "fast": 2.5e-2}[PRECISION]
# It leaves Mesa's software driver as the only one. ggml takes a device of that kind only if it is named.
LAVAPIPE = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*"), None)
HAS_VULKAN = bool(LAVAPIPE) and (PREFIX / "lib/libggml-vulkan.so").exists()
NO_VULKAN = {"GGML_DISABLE_VULKAN": "1"}
SOFTWARE_VULKAN = {"VK_DRIVER_FILES": str(LAVAPIPE), "GGML_VK_VISIBLE_DEVICES": "0"} if HAS_VULKAN else NO_VULKAN

IS_LLAMA_1 = "moe_cache_size" in (PREFIX / "include/llama.h").read_text()


def compile_c(source, output, *flags):
    paths = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib"]
    # The host's libraries may need a newer libstdc++ than the linker's, and bring their own.
    strict = ["-Wall", "-Wextra", "-Werror", "-Wl,--allow-shlib-undefined"]
    # The newer host deprecates the only way to decode that the older has.
    strict.append("-Wno-deprecated-declarations")
    subprocess.run(["cc", *strict, *paths, source, *flags, "-o", output], check=True)
    return output


def run(command, stdin=b"", has_vulkan=False, **variables):
    """Its stdout, and its stderr as text."""
    words = [str(word) for word in command]
    variables = os.environ | ({} if has_vulkan else NO_VULKAN) | variables
    done = subprocess.run(words, input=stdin, capture_output=True, env=variables, timeout=300)
    said = done.stderr.decode(errors="replace")
    assert done.returncode == 0, said
    return done.stdout, said


class Counts(NamedTuple):
    blocks: int = 0
    # The blocks that end in their sum.
    sums: int = 0
    expert_products: int = 0
    dense_products: int = 0
    dense_calls: int = 0


def counts(said):
    """How the plug-in says that it ran its nodes, which no result shows."""
    lines = re.findall(r"moe-ggml: ran (.*);", said)
    return Counts(*map(int, re.findall(r"\d+", lines[-1]))) if lines else Counts()


class Divisions(NamedTuple):
    blocks: int = 0
    undivided: int = 0
    # The experts of the divided blocks.
    uploaded: int = 0
    ahead: int = 0
    cached: int = 0
    of_cpu: int = 0


def divisions(said):
    """The sums over all GPUs."""
    lines = [list(map(int, re.findall(r"\d+", it))) for it in re.findall(r"moe-ggml: divided (.*); a block", said)]
    return Divisions(*map(sum, zip(*lines, strict=True)))


def matched_graphs(said):
    return int(re.findall(r"matched (\d+) graphs", said)[-1])


def error(got, expected):
    return np.linalg.norm(got.reshape(expected.shape) - expected) / np.linalg.norm(expected)
