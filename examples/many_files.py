"""Match queries to documents that lie in many files, against negatives from all of the files.

One loader gives batches of one shape, which is what a TPU's MpDeviceLoader needs. The files are
made up, unless --files names some with the columns `query` and `document`, both vectors.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from examples.options import positive
from liveloader import DataLoader, FileDataset, Negatives

NEGATIVES = 7


def write_files(folder: Path, files: int = 20) -> None:
    """Each file holds one topic, so negatives from a row's own file would not be typical."""
    random = np.random.default_rng(0)
    mixing = random.normal(0, 0.25, (16, 24))
    for number in range(files):
        query = random.normal(size=16) + random.normal(size=(random.integers(200, 800), 16))
        document = query @ mixing + random.normal(size=(len(query), 24))
        np.savez(folder / f"part-{number}.npz", query=query, document=document)


def open_files(pattern: str | Path, cache_dir: Path | None = None) -> FileDataset:
    try:
        dataset = FileDataset(pattern, columns=["query", "document"], cache_dir=cache_dir)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    if len(dataset) < 2 or any(np.ndim(value) != 1 for value in dataset[0].values()):
        raise SystemExit(f"{pattern} should hold rows whose query and document are vectors")
    return dataset


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Multiplies, because the shape of `values[mask]` would vary and XLA would compile again."""
    return (values * mask).sum() / mask.sum()


def train(dataset: FileDataset, epochs: int) -> None:
    negatives = Negatives(NEGATIVES, fields=["document"])
    loader = DataLoader(
        dataset, 256, shuffle=True, seed=0, negatives=negatives, pad_last=True, with_info=True
    )
    model = nn.Linear(len(dataset[0]["query"]), len(dataset[0]["document"]), bias=False)
    optimiser, shapes = torch.optim.Adam(model.parameters(), 0.01), set()
    for epoch in range(epochs):
        right = rows = 0
        # On a TPU, iterate over MpDeviceLoader(loader, device).
        for batch, others, info in loader:
            mask = info.mask.to(batch["query"].device)  # info stays on the CPU
            candidates = torch.cat([batch["document"][:, None], others["document"]], 1).float()
            scores = torch.einsum("bd,bkd->bk", model(batch["query"].float()), candidates)
            optimiser.zero_grad()
            masked_mean(-scores.log_softmax(1)[:, 0], mask).backward()
            optimiser.step()
            right += ((scores.argmax(1) == 0) & mask).sum()
            rows += info.mask.sum()
            shapes.add(tuple(candidates.shape))
        print(f"Epoch {epoch}: {right / rows:.1%} of {int(rows):,} documents beat their negatives")

    drawn = info.negative_indices[info.mask].flatten().tolist()
    files = {dataset.locate(index)[0] for index in drawn}
    print(f"Every shape that the candidates had: {shapes}")
    print(f"The last batch's negatives came from {len(files)} of {len(dataset.files)} files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", help="a folder, or a quoted pattern such as 'rows/*.parquet'")
    parser.add_argument("--epochs", type=positive, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.files:
        train(open_files(arguments.files), arguments.epochs)
    else:
        with tempfile.TemporaryDirectory() as name:
            write_files(folder := Path(name))
            train(open_files(folder / "*.npz", folder / "cache"), arguments.epochs)


if __name__ == "__main__":
    main()
