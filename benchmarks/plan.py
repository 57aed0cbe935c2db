"""Compares `moe plan` on a config alone with the same model as it loads and generates under transformers.

The plan and the run take turns. Each time is the median over the rounds.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import moe_cpu.transformers
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

PROMPT, DECODED = 512, 32
TEXT = Path(__file__).parents[1] / "examples/sample.txt"


class Clock:
    """Adds up the time that a model spends in its routed experts."""

    def __init__(self, model: Any) -> None:
        self.experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
        self.seconds = 0.0
        for module in self.experts:
            module.register_forward_pre_hook(lambda *_: self._add(-time.perf_counter()))
            module.register_forward_hook(lambda *_: self._add(time.perf_counter()))

    def _add(self, seconds: float) -> None:
        self.seconds += seconds

    def take_ms(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return 1e3 * seconds


def measured(model: Any, clock: Clock, tokens: torch.Tensor) -> tuple[float, float]:
    """The experts' milliseconds for a token, in decoding and in a prompt."""
    model.generate(tokens[:, :1], min_new_tokens=DECODED, max_new_tokens=DECODED, do_sample=False)
    decoding = clock.take_ms() / DECODED
    model(tokens[:, :PROMPT], logits_to_keep=1)
    return decoding, clock.take_ms() / PROMPT


def planned(moe: str, model: str) -> list[dict[str, Any]]:
    """The model as stored, in int8 and in int4."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(hf_hub_download(model, "config.json"), folder)
        plan = json.loads(subprocess.check_output([moe, "plan", folder, "--json"]))
    return [plan, *plan["alternatives"]]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--moe", default="moe")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT.read_text(), return_tensors="pt").input_ids
    models = [moe_cpu.transformers.load(arguments.model, quantize=it) for it in (None, "int8", "int4")]
    clocks = [Clock(model) for model in models]

    plans, runs = [], []
    for _ in range(arguments.rounds):
        plans.append(planned(arguments.moe, arguments.model))
        runs.append([measured(model, clock, tokens) for model, clock in zip(models, clocks, strict=True)])
    for index, clock in enumerate(clocks):
        choice = plans[0][index]
        loaded = sum(module.nbytes for module in clock.experts)
        print(f"{choice['flags'] or 'as stored'}: {choice['experts_bytes']} bytes planned, {loaded} loaded")
        for phase, key in enumerate(["decode_ms_per_token", "prompt_ms_per_token"]):
            times = [plan[index]["speed"][key] for plan in plans], [run[index][phase] for run in runs]
            plan, run = map(statistics.median, times)
            ratios = sorted(first / second for first, second in zip(*times, strict=True))
            print(f"  {key}: {plan:.2f} planned, {run:.2f} measured; rounds {ratios[0]:.2f} to {ratios[-1]:.2f}")


if __name__ == "__main__":
    main()
