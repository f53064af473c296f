"""Pipelines on other libraries, each of which is imported only when its pipeline is built."""

from __future__ import annotations

import os
import string
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms import v2

from .common import MEAN, STD, Built
from .corpus import WORDS, read_index


def timm(root: Path, count: int) -> Built:
    """timm's training script with DeiT's RandAugment, up to the bytes that go to the device."""
    from timm.data import create_dataset, create_loader

    dataset = create_dataset("", root=str(root), split="train", is_training=True)
    del dataset.reader.samples[count:]
    prefetcher = create_loader(
        dataset,
        input_size=(3, 224, 224),
        batch_size=64,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="random",
        re_prob=0.25,
        re_mode="pixel",
        device=torch.device("cpu"),
        persistent_workers=False,
    )
    # The prefetcher normalises and erases, which is a GPU's work in training.
    loader = prefetcher.loader
    names = "batch_size", "sampler", "drop_last", "collate_fn", "worker_init_fn"
    return loader.dataset, {name: getattr(loader, name) for name in names}


class Captions(Dataset):
    def __init__(self, table, preprocess, tokenizer):
        self.table, self.preprocess, self.tokenizer = table, preprocess, tokenizer

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        row = self.table.iloc[index]
        with Image.open(row["filepath"]) as image:
            pixels = self.preprocess(image)
        return pixels, torch.tensor(self.tokenizer.encode(row["title"]).ids)


def to_rgb(image):
    return image.convert("RGB")


def caption_tokenizer(length):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", *letters, *WORDS[::2]])
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    return tokenizer


def clip(root: Path, count: int) -> Built:
    """OpenCLIP's training from a table, which converts to RGB only after the crop."""
    import pandas as pd

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    bicubic = transforms.InterpolationMode.BICUBIC
    preprocess = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.9, 1.0), interpolation=bicubic),
            to_rgb,
            transforms.ToTensor(),
            transforms.Normalize((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
        ]
    )
    rows = [(str(root / row["file"]), row["caption"]) for row in read_index(root, count)]
    table = pd.DataFrame(rows, columns=["filepath", "title"])
    dataset = Captions(table, preprocess, caption_tokenizer(77))
    return dataset, {"batch_size": 64, "shuffle": True, "drop_last": True}


def collate_examples(examples):
    return {
        "pixel_values": torch.stack([example["pixel_values"] for example in examples]),
        "labels": torch.tensor([example["label"] for example in examples]),
    }


def huggingface(root: Path, count: int) -> Built:
    """Transformers' image classification example in v2, on JPEGs inside the table as on the Hub."""
    import datasets

    augment = v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean=[0.5] * 3, std=[0.5] * 3),
        ]
    )

    def preprocess(examples):
        examples["pixel_values"] = [augment(image.convert("RGB")) for image in examples["image"]]
        return examples

    rows = read_index(root, count)
    columns = {
        "image": [{"bytes": (root / row["file"]).read_bytes(), "path": None} for row in rows],
        "label": [row["label"] for row in rows],
    }
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=10))
    dataset = datasets.Dataset.from_dict(columns, features).with_transform(preprocess)
    return dataset, {"batch_size": 32, "shuffle": True, "collate_fn": collate_examples}


def albumentations(root: Path, count: int) -> Built:
    """The augmentation that the notebooks of Kaggle's cassava competition share."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the network
    import albumentations as A
    import cv2
    import pandas as pd
    from albumentations.pytorch import ToTensorV2

    cv2.setNumThreads(0)

    class Leaves(Dataset):
        def __init__(self, frame, transform):
            self.names, self.labels = frame["file"].values, frame["label"].values
            self.transform = transform

        def __len__(self):
            return len(self.names)

        def __getitem__(self, index):
            image = cv2.imread(f"{root}/{self.names[index]}")
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
            image = self.transform(image=image)["image"]
            return image, torch.tensor(self.labels[index]).long()

    steps = [
        A.RandomResizedCrop((256, 256)),
        A.Transpose(p=0.5),
        A.HorizontalFlip(p=0.5),
        A.VerticalFlip(p=0.5),
        # ShiftScaleRotate's defaults, in the class that has replaced it
        A.Affine(scale=(0.9, 1.1), translate_percent=(-0.0625, 0.0625), rotate=(-45, 45), p=0.5),
        A.HueSaturationValue(0.2, 0.2, 0.2, p=0.5),
        A.RandomBrightnessContrast((-0.1, 0.1), (-0.1, 0.1), p=0.5),
        A.Normalize(mean=MEAN, std=STD, max_pixel_value=255.0),
        A.CoarseDropout(p=0.5),
        ToTensorV2(),
    ]
    dataset = Leaves(pd.DataFrame(read_index(root, count)), A.Compose(steps, seed=42))
    return dataset, {"batch_size": 32, "shuffle": True, "drop_last": True}
