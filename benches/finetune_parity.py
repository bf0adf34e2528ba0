"""Fine-tunes MiniLM here and in PyTorch from the same batches, and loads our adapter with PEFT.

Needs torch, transformers and peft. Exits with 1 if the losses or the adapted outputs differ.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModel

STEPS, ROWS, TOKENS, CLASSES = 10, 6, 12, 4
TOLERANCE = 1e-3


def random_batches() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    lengths = torch.randint(4, TOKENS + 1, (STEPS, ROWS, 1))
    classes = torch.randint(CLASSES, (STEPS, ROWS))
    # Each class has words of its own, so there is something to learn.
    tokens = 2000 + 20 * classes.unsqueeze(2) + torch.randint(20, (STEPS, ROWS, TOKENS))
    return {"tokens": tokens, "mask": (torch.arange(TOKENS) < lengths).long(), "classes": classes}


def mean_state(model: torch.nn.Module, batches: dict[str, torch.Tensor], step: int) -> torch.Tensor:
    mask = batches["mask"][step]
    states = model(input_ids=batches["tokens"][step], attention_mask=mask).last_hidden_state
    return (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)


def pytorch_losses(folder: str, batches: dict[str, torch.Tensor]) -> torch.Tensor:
    # candle's BERT has no dropout.
    model = AutoModel.from_pretrained(folder).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for step in range(STEPS):
        scores = mean_state(model, batches, step)[:, :CLASSES]
        loss = torch.nn.functional.cross_entropy(scores, batches["classes"][step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--features", default="", help="cargo features, such as cuda")
    args = parser.parse_args()
    folder = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["config.json", "model.safetensors"]
    )
    batches = random_batches()
    with tempfile.TemporaryDirectory() as exchange:
        save_file(batches, Path(exchange, "batches.safetensors"))
        cargo = ["cargo", "bench", "--bench", "finetune", "--features", args.features, "--"]
        options = ["--model", folder, "--exchange", exchange, "--devices", args.devices]
        subprocess.run(cargo + options, cwd=Path(__file__).parent.parent, check=True)
        ours = load_file(Path(exchange, "results.safetensors"))
        base = AutoModel.from_pretrained(folder).eval()
        without_adapter = mean_state(base, batches, 0)
        with_adapter = mean_state(PeftModel.from_pretrained(base, Path(exchange, "adapter")).eval(), batches, 0)

    theirs = pytorch_losses(folder, batches)
    for step, (our_loss, their_loss) in enumerate(zip(ours["losses"], theirs, strict=True), 1):
        print(f"step {step:2}: {our_loss:.6f} here, {their_loss:.6f} in PyTorch")
    loss_gap = (ours["losses"] - theirs).abs().max().item()
    output_gap = (ours["outputs"] - with_adapter).abs().max().item()
    effect = (with_adapter - without_adapter).abs().max().item()
    print(f"the losses differ by up to {loss_gap:.1e}")
    print(f"PEFT's outputs differ from ours by up to {output_gap:.1e}, and the adapter moves them by {effect:.1e}")
    return 0 if loss_gap < TOLERANCE and output_gap < TOLERANCE < effect else 1


if __name__ == "__main__":
    sys.exit(main())
