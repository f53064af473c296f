"""Train a tiny language model on three packed corpora, kill it, and resume on another world size.

The batch size ramps up and the mixture changes on the way. The run is made twice: undisturbed on
one rank, and on two ranks that are killed and then resumed on three. Both get the same global
batches. The text is the code, docstrings and comments of Python's standard library, as bytes.
"""

from __future__ import annotations

import argparse
import ast
import itertools
import json
import multiprocessing
import re
import sysconfig
import tempfile
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from examples.options import positive
from liveloader import DataLoader, FileDataset, MixtureSampler, PackedDataset

CORPORA = "code", "docstrings", "comments"
MODULES = "argparse", "calendar", "difflib", "statistics", "textwrap"
LENGTH, EOS, WIDTH, HEADS = 64, 256, 32, 2
STEPS, SAVE_EVERY, PACKS_PER_EPOCH = 60, 10, 300
BATCH_SIZES = {0: 6, 12: 12, 38: 24}
"""The global batch size from each step on. It must be a multiple of the world size."""
MIXTURES = {0: [4, 1, 1], 24: [1, 1, 1], 45: [0, 2, 1]}


def write_corpora(folder: Path) -> None:
    texts: dict[str, list[str]] = {name: [] for name in CORPORA}
    for module in MODULES:
        source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text("utf-8")
        texts["comments"] += re.findall(r"^ *# (.*)", source, re.M)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                texts["docstrings"].append(docstring := ast.get_docstring(node) or "")
                texts["code"].append(ast.unparse(node.body[bool(docstring) :]))
    for name, documents in texts.items():
        lines = (json.dumps({"input_ids": list(text.encode())}) for text in documents if text)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))


def packed_corpora(folder: Path) -> ConcatDataset:
    files = (FileDataset(folder / f"{name}.jsonl", cache_dir=folder / "cache") for name in CORPORA)
    return ConcatDataset([PackedDataset(documents, LENGTH, eos=EOS) for documents in files])


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(EOS + 1, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, EOS + 1)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Return the summed loss. A token sees only the earlier ones of its own document."""
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        hidden = (distance < 0) | (distance > position_ids[:, :, None])
        states = self.tokens(input_ids) + self.positions(position_ids)
        logits = self.head(self.layer(states, hidden.repeat_interleave(HEADS, 0)))
        labels = input_ids.masked_fill(position_ids == 0, -100)
        return nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
        )


def untrained() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = LanguageModel()
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def follow_schedule(loader: DataLoader, step: int) -> None:
    """Every rank makes the same changes, and they show in this very step's batch."""
    size = BATCH_SIZES[max(first for first in BATCH_SIZES if first <= step)]
    loader.batch_size = size // dist.get_world_size()
    if step in MIXTURES:  # a checkpoint holds the mixture, but not the batch size
        loader.remix(MIXTURES[step])
        loader.sync()


def of_all_ranks(values: Tensor) -> Tensor:
    dist.all_gather(
        parts := [torch.empty_like(values) for _ in range(dist.get_world_size())], values
    )
    return torch.cat(parts)


def train(corpora: ConcatDataset, checkpoint: Path, log: Path, stop: int) -> None:
    """Train until step `stop`, from the checkpoint if there is one."""
    sampler = MixtureSampler(corpora, MIXTURES[0], PACKS_PER_EPOCH)
    loader = DataLoader(corpora, sampler=sampler, seed=0, distributed=True, with_info=True)
    model, optimiser = untrained()
    parts, first = {"model": model, "optimiser": optimiser, "loader": loader}, 0
    if checkpoint.exists():
        first = (saved := torch.load(checkpoint, weights_only=True))["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel = nn.parallel.DistributedDataParallel(model)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # epoch after epoch
    for step in range(first, stop):
        follow_schedule(loader, step)
        batch, info = next(batches)
        whole = {name: of_all_ranks(values) for name, values in batch.items()}
        # With the mean over all ranks' tokens, the gradient does not depend on the world size.
        loss = parallel(**batch) / whole["position_ids"].count_nonzero()
        optimiser.zero_grad()
        (loss * dist.get_world_size()).backward()
        optimiser.step()

        record = {
            "step": step,
            "epoch": info.epoch,
            "mixture": of_all_ranks(info.sources).bincount(minlength=len(CORPORA)).tolist(),
            "batch": zlib.crc32(torch.stack(list(whole.values())).numpy()),
            "loss": of_all_ranks(loss.detach()[None]).sum().item(),
        }
        if dist.get_rank() == 0:
            if (step + 1) % SAVE_EVERY == 0:  # one rank's state serves all, on any world size
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step + 1, **states}, partial := checkpoint.with_suffix(".tmp"))
                partial.replace(checkpoint)
            with log.open("a") as file:
                print(json.dumps(record), file=file)


def rank_main(
    rank: int, world_size: int, corpora: ConcatDataset, checkpoint: Path, log: Path, stop: int
) -> None:
    torch.set_num_threads(1)
    meeting = log.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
    train(corpora, checkpoint, log, stop)
    if stop < STEPS:  # wait to be killed, so that it happens at a known step
        multiprocessing.parent_process().join()
    dist.barrier()
    dist.destroy_process_group()


def run(corpora: ConcatDataset, checkpoint: Path, world_size: int, stop: int = STEPS) -> list[dict]:
    """Start the ranks, kill them if `stop` is before the end, and return their steps' records."""
    log = Path(tempfile.mkdtemp(dir=checkpoint.parent), "log.jsonl")
    log.touch()
    arguments = world_size, corpora, checkpoint, log, stop
    ranks = [
        multiprocessing.Process(target=rank_main, args=(rank, *arguments))
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    try:
        while any(process.is_alive() for process in ranks):
            if any(process.exitcode for process in ranks):
                break
            if stop < STEPS and f'"step": {stop - 1},' in log.read_text():
                break
            time.sleep(0.05)
        if any(process.exitcode for process in ranks):
            raise SystemExit("A rank has failed.")
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return [json.loads(line) for line in log.read_text().splitlines()]


def compare(whole: list[dict], killed: list[dict], resumed: list[dict]) -> None:
    print("step  epoch  packs of each corpus  global batch and loss: undisturbed;  interrupted")
    for name, records in {"killed": killed, "resumed": resumed}.items():
        for record in records[::5]:
            runs = (
                f"{each['batch']:08x} {each['loss']:.3f}"
                for each in (whole[record["step"]], record)
            )
            place = f"{record['step']:4}{record['epoch']:7}  {record['mixture']!s:<29}"
            print(place, *runs, name, sep="  ")
    both = killed + resumed
    same = sum(record["batch"] == whole[record["step"]]["batch"] for record in both)
    print(f"Killed after {len(killed)} steps, and resumed from step {resumed[0]['step']}")
    print(f"{same} of {len(both)} global batches are those of the undisturbed run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"type": int, "choices": [1, 2, 3, 6]}
    parser.add_argument("--before", default=2, help="the world size that is killed", **sizes)
    parser.add_argument("--after", default=3, help="the world size that resumes", **sizes)
    parser.add_argument("--kill-at", type=positive, default=34, help=f"a step below {STEPS}")
    arguments = parser.parse_args()
    if arguments.kill_at >= STEPS:
        parser.error(f"--kill-at must be below {STEPS}")
    with tempfile.TemporaryDirectory() as name:
        write_corpora(folder := Path(name))
        corpora = packed_corpora(folder)
        for corpus, packs in zip(CORPORA, corpora.datasets, strict=True):
            print(f"{corpus}: {packs}")
        print(f"The model has {sum(map(torch.numel, untrained()[0].parameters())):,} parameters")
        whole = run(corpora, folder / "undisturbed.pt", 1)
        killed = run(corpora, folder / "interrupted.pt", arguments.before, arguments.kill_at)
        resumed = run(corpora, folder / "interrupted.pt", arguments.after)
    compare(whole, killed, resumed)


if __name__ == "__main__":
    main()
