"""Runs the manual's commands and Python examples, and follows its links.

A tiny model stands in for Granite, in a cache of the hub's. The Rust examples are doctests of moe-kernels.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from gguf_models import Model
from tiny import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GRANITE = "models--ibm-granite--granite-3.1-1b-a400m-instruct"
FENCE = re.compile(r"^```([\w,]*)\n(.*?)^```$", re.M | re.S)
# What is not run here, by a pattern that it matches.
ELSEWHERE = {
    r"^(pip install|cargo install|cargo run)": "`cargo xtask installs` runs it",
    r"^cargo (xtask|build|bench)": "it builds or benchmarks the whole project",
    r"llama-server|llama_cpp": "it needs llama.cpp, and moe-ggml/tests has its like",
    r"vllm serve": "it needs vLLM, and `cargo xtask vllm` has its like",
    r"sglang|cuda|benchmarks/(export|offload|kt_stack|llama_gpu|make_model)|examples/hybrid": "it needs a GPU",
    r"benchmarks/(llama_bench|vllm_bench|quantize|plan)|examples/generate|OWNER/|deepseek-ai/": "it needs a download",
    r"benchmarks/summary": "it needs matplotlib, and rewrites the plot",
}
# They time large layers.
SLOW = r"^moe bench --|^moe selftest|^python benchmarks/"


def blocks(page, language):
    return [text for kind, text in FENCE.findall(page.read_text()) if kind == language]


def why_not(code):
    if re.search(SLOW, code) and "MOE_SLOW" not in os.environ:
        return "it is slow, and `cargo xtask test --all` runs it"
    return next((why for pattern, why in ELSEWHERE.items() if re.search(pattern, code)), None)


def save_granite(folder):
    tiny("granitemoe", hidden_size=1024, num_hidden_layers=4).to(torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture(scope="module")
def shell(moe, tmp_path_factory):
    """Runs a program in a folder that has what the manual takes a user to have."""
    home = tmp_path_factory.mktemp("manual")
    save_granite(home / f"hub/{GRANITE}/snapshots/{'1' * 40}")
    (home / f"hub/{GRANITE}/refs").mkdir()
    (home / f"hub/{GRANITE}/refs/main").write_text("1" * 40)
    Model("qwen3moe").save(home / "model.gguf")
    for name in "benchmarks", "examples", "moe-c":
        (home / name).symlink_to(ROOT / name)
    (home / "target").mkdir()
    (home / "target/release").symlink_to(moe.parent)

    path = os.pathsep.join([str(moe.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"HOME": str(home), "PATH": path, "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
    # What torchrun would set for one process.
    variables |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"}
    return lambda *command: subprocess.run(command, cwd=home, env=os.environ | variables, check=True)


# In the order of each page, since a command may use what an earlier one has made.
COMMANDS = [line for page in PAGES for text in blocks(page, "sh") for line in text.replace("\\\n", "").splitlines()]
EXAMPLES = [text for page in PAGES for text in blocks(page, "python")]


@pytest.mark.parametrize("line", list(dict.fromkeys(COMMANDS)), ids=lambda line: line[:70])
def test_a_command(line, shell, moe):
    if why := why_not(line):
        pytest.skip(why)
    if "target/release" in line and not moe.with_name("libmoe_c.so").exists():
        pytest.skip("the C library is not in the wheel")
    shell("bash", "-e", "-o", "pipefail", "-c", line)


def test_the_python_examples(shell):
    """They share a process, since importing PyTorch takes most of their time."""
    examples = [text for text in EXAMPLES if not why_not(text)]
    assert len(examples) >= 4
    shell("python", "-c", "import sys; [exec(text, {}) for text in sys.argv[1:]]", *examples)


@pytest.mark.parametrize("text", [text for text in EXAMPLES if why_not(text)], ids=why_not)
def test_a_python_example_that_cannot_run_here(text):
    compile(text, "example", "exec")
    pytest.skip(f"only its syntax is checked: {why_not(text)}")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_all_code_names_its_language(page):
    prose = FENCE.sub("", page.read_text())
    assert not re.search(r"\n\n    \S", prose)
    assert {kind for kind, _ in FENCE.findall(page.read_text())} <= {
        "c",
        "sh",
        "python",
        "rust",
        "rust,no_run",
        "text",
        "toml",
    }
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
