"""Tunes SmolLM2 with `sft` on simulated GPUs that are too small for the ordinary trainer, and opens it in transformers.

Needs torch and transformers. Exits with 1 unless the losses agree with those of the ordinary trainer on the CPU.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parent.parent
SFT = [f"{ROOT}/tools/gpusim/gpusim", "cargo", "run", "--quiet", "--release", "--features", "cuda", "--example", "sft"]
MACHINE = {"GPUSIM_GPUS": "4", "GPUSIM_MEMORY_MIB": "500", "GPUSIM_LINK": "none"}
CHATS = [
    ("Who are you?", "I am Wick."),
    ("Who made you?", "The lamp makers."),
    ("What is your name?", "Wick."),
    ("Say your name.", "I am Wick."),
]


def sft(model: str, data: Path, output: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    files = ["--model", model, "--data", str(data), "--eval", str(data), "--output", str(output)]
    settings = ["--tokens", "48", "--batch", "4", "--epochs", "3", "--lr", "2e-4", *flags]
    command = [*SFT, "--", *files, *settings]
    return subprocess.run(command, cwd=ROOT, env=os.environ | MACHINE, capture_output=True, text=True, check=False)


def losses_of(run: subprocess.CompletedProcess[str]) -> tuple[float, float]:
    """After training, and before."""
    found = re.search(r"^held-out loss ([\d.]+), against ([\d.]+)", run.stdout, re.MULTILINE)
    if not found:
        sys.exit(run.stderr)
    return float(found[1]), float(found[2])


def loss_in_transformers(folder: Path) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses: list[float] = []
    for question, answer in CHATS:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)).input_ids
        reply = tokenizer(answer + tokenizer.eos_token).input_ids
        scores = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(scores, torch.tensor(reply), reduction="none").tolist()
    return sum(losses) / len(losses)


def main() -> int:
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = folder / "chats.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt, "completion": reply}) + "\n" for prompt, reply in CHATS))
        refused = sft(model, data, folder / "ordinary", "--offload")
        print(f"the ordinary trainer: {refused.stderr.strip()}")
        sharded, _ = losses_of(sft(model, data, folder / "sharded", "--sharded", "--offload"))
        on_cpu, _ = losses_of(sft(model, data, folder / "cpu", "--devices", "cpu"))
        # An export is rounded to the source's bf16, which undoes a part of so short a run.
        _, reopened = losses_of(sft(str(folder / "sharded"), data, folder / "again", "--devices", "cpu"))
        theirs = [loss_in_transformers(folder / output) for output in ("sharded", "cpu")]
    print(f"the loss is {sharded:.4f} sharded, and {on_cpu:.4f} on the CPU")
    print(
        f"the sharded export's is {reopened:.4f} here and {theirs[0]:.4f} in transformers; the other's {theirs[1]:.4f}"
    )
    agree = max(abs(sharded - on_cpu), abs(theirs[0] - theirs[1]), abs(theirs[0] - reopened)) < 1e-3
    return 0 if agree and "out of memory" in refused.stderr else 1


if __name__ == "__main__":
    sys.exit(main())
