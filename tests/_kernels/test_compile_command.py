"""`python -m liveloader compile`. On a machine that has run the other tests, most is stored."""

import re
from pathlib import Path

import pytest
from helpers import run_script, start_script

from liveloader import _kernels
from liveloader._fetch.precompiling import LOADERS

ROOT = Path(_kernels.__file__).parent
KERNELS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): names
    for path in ROOT.rglob("*.py")
    if (names := re.findall(r"^@(?:short_)?kernel\ndef (\w+)", path.read_text(), re.M))
}
COMMAND = """
    import sys
    from liveloader.__main__ import main

    sys.argv[1:] = ["compile"]
    status = main()
"""


def test_the_command_knows_every_module_of_kernels():
    assert set(LOADERS) == set(KERNELS)


ORDINARY_USE = """
    import numpy as np, pathlib, torch
    from torch.utils.data import TensorDataset
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2
    from vision import cifar, photo_folder, recipe
    from liveloader import DataLoader, FileDataset, Negatives, TransformedDataset
    from liveloader._kernels.folders import locations

    stored = set(locations)
    photo_folder(pathlib.Path("photos"), [(40, 50), (60, 30)])
    np.save("rows.npy", np.zeros((8, 3)))
    erase = v2.RandomErasing(1)
    steps = [v2.RandomResizedCrop(16), v2.RandAugment(), v2.ColorJitter(0.4), v2.GaussianBlur(3)]
    tail = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), erase]
    datasets = [cifar(recipe()), ImageFolder("photos", v2.Compose(steps + tail))]
    for dtype in (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        datasets.append(cifar(v2.Compose([v2.ToImage(), v2.ToDtype(dtype, scale=True), erase])))
        images = TensorDataset(torch.ones(4, 3, 8, 8, dtype=dtype))
        datasets.append(TransformedDataset(images, v2.RandomHorizontalFlip()))
    loaders = [DataLoader(each, 2, num_workers=1, timeout=99) for each in datasets]
    loaders += [
        DataLoader(datasets[1], 2, cache="10MB"),
        DataLoader(FileDataset("rows.npy"), 2, num_workers=1, timeout=99),
        DataLoader(TensorDataset(torch.arange(9), torch.arange(9)), 3, negatives=Negatives(2)),
    ]
    for loader in loaders:
        assert [*loader, *loader] and loader.report().path == "fused", loader.report()
    print("missed:", sorted(set(locations) - stored), "stored:", *stored)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)  # it may have everything to compile
def test_it_stores_all_that_is_used_and_needs_no_extra(tmp_path):
    extras = "PIL", "torchvision", "simplejpeg", "pyarrow", "pandas", "h5py", "fsspec"
    without_extras = f"\n    import sys; sys.modules.update(dict.fromkeys({extras}))"
    with start_script(tmp_path, f"{without_extras}{COMMAND}    sys.exit(status)") as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "") and "are stored in" in out

    again = run_script(tmp_path, COMMAND + ORDINARY_USE)
    assert again.count("already stored") == len(KERNELS) and "missed: []" in again
    for module, names in KERNELS.items():
        assert f" {module}-" in again or all(f" {module}.{name}-" in again for name in names)


@pytest.mark.slow
def test_it_fails_with_the_remedy_if_nothing_can_be_stored(tmp_path):
    full_disk = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    with start_script(tmp_path, f"{full_disk}{COMMAND}    sys.exit(status)", env=env) as process:
        _, err = process.communicate()
    assert process.returncode == 2 and f"in {tmp_path}" in err and "set NUMBA_CACHE_DIR" in err
