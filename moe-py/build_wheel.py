"""The wheel's native parts: the Python module, the `moe` command and the plug-in for llama.cpp.

One call of cargo builds them all, so the kernels are compiled once.
"""

import json
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE = "moe_cpu/_native.abi3.so"
SHIM = "moe-py/python/moe_cpu/_shim"


def build(root: str, packages: list[str]) -> dict[str, Path]:
    """The file of each library and program, by the name of its target."""
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    command += [f"--package={package}" for package in packages]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    messages = [json.loads(line) for line in output.splitlines()]
    return {it["target"]["name"]: Path(it["filenames"][0]) for it in messages if it["reason"] == "compiler-artifact"}


def platform_tag() -> str:
    """We link only to what manylinux allows, so the wheel runs on this glibc and any later one."""
    library, version = platform.libc_ver()
    tag = f"manylinux-{version}-{platform.machine()}" if library == "glibc" else sysconfig.get_platform()
    return tag.replace("-", "_").replace(".", "_")


class NativeParts(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        has_plugin = sys.platform == "linux"
        built = build(self.root, ["moe-py", "moe-cli"] + ["moe-ggml"] * has_plugin)
        self.staging = tempfile.TemporaryDirectory()

        def stripped(target: str) -> str:
            copy = str(Path(self.staging.name, target))
            subprocess.run(["strip", "-x", "-o", copy, built[target]], check=True)
            return copy

        if version == "editable":
            shutil.copy(built["moe_py"], Path(self.root, "moe-py/python", MODULE))
        else:
            build_data["force_include"][stripped("moe_py")] = MODULE
        build_data["shared_scripts"][stripped("moe")] = "moe"
        if has_plugin:
            build_data["shared_data"][stripped("moe_ggml")] = "lib/moe-kernels/libmoe_ggml.so"
            # `moe exec` cannot know where Python keeps the package, so it has a copy of this.
            for source in Path(self.root, SHIM).glob("kt_kernel/*.py"):
                build_data["shared_data"][str(source)] = f"lib/moe-kernels/python/kt_kernel/{source.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
