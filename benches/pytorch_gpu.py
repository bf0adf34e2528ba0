"""Measures the GPTs of `cargo bench --bench scaling` in eager PyTorch, with flash attention and fused AdamW."""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS = 768, 12
TOKENS = {"gpt": 256, "gpt-long": 1024}
WORDS = {"gpt": 50_257, "gpt-long": 50_304}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).split(WIDTH, 2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, words: int, tokens: int, depth: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, WIDTH), nn.Parameter(torch.zeros(tokens, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, words: Tensor, targets: Tensor) -> Tensor:
        scores = functional.linear(self.blocks(self.words(words) + self.positions), self.words.weight)
        return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def measure(rank: int, processes: int, args: argparse.Namespace, store: str) -> None:
    device = torch.device("cpu") if args.cpu else torch.device("cuda", rank)
    library = torch.get_device_module(device)
    library.set_device(device)
    words, tokens = WORDS[args.workload], TOKENS[args.workload]
    model: nn.Module = Gpt(words, tokens, args.depth).to(device)
    if args.ddp:
        backend = "gloo" if args.cpu else "nccl"
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=processes)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randint(words, (2, args.rows, tokens), pin_memory=not args.cpu)
    times = []
    for _ in range(args.samples + 1):
        start = time.perf_counter()
        for _ in range(args.steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=args.workload == "gpt-long"):
                loss = model(*batch.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
        library.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / args.steps)
    # The first timing is the warm-up.
    median = statistics.median(times[1:])
    if rank == 0:
        rate = processes * args.rows * tokens * 1e3 / median
        print(f"{median:.2f} ms a step, {rate:,.0f} tokens a second, measured with torch {torch.__version__}")
    if args.ddp:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=TOKENS, default="gpt-long")
    parser.add_argument("--ddp", action="store_true", help="a process for each GPU")
    parser.add_argument("--cpu", action="store_true", help="tries the script without a GPU")
    for flag, usual in [("--rows", 8), ("--depth", 12), ("--samples", 5), ("--steps", 4)]:
        parser.add_argument(flag, type=int, default=usual)
    args = parser.parse_args()
    if not args.cpu and not torch.cuda.is_available():
        parser.error("this torch sees no GPU")
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    processes = (2 if args.cpu else torch.cuda.device_count()) if args.ddp else 1
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (processes, args, os.path.join(folder, "store")), nprocs=processes)


if __name__ == "__main__":
    main()
