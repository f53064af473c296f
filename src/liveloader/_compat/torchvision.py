"""torchvision's private names. If one is gone, the step that needed it runs as written."""

from __future__ import annotations

from typing import Any

TV_IMAGE_MODULE = "torchvision.tv_tensors._image"


def fills_by_type(step: Any) -> Any:
    """Return a v2 step's dict of fills, by the type of the input or under "others"."""
    return step._fill


def log_ratio_of(step: Any) -> list[float] | None:
    """Return the logarithms of the ratios that a v2 `RandomResizedCrop` was made with."""
    logs = getattr(step, "_log_ratio", None)
    return None if logs is None else logs.tolist()


def policies_of(step: Any, *, v2: bool) -> Any:
    return step._policies if v2 else step.policies


def augmentation_space(step: Any, bins: int, *size: int, v2: bool) -> dict[str, tuple[Any, bool]]:
    """Return each operation's magnitudes for images of this size, and whether they are signed."""
    if v2:
        return {n: (f(bins, *size), signed) for n, (f, signed) in step._AUGMENTATION_SPACE.items()}
    sized = () if type(step).__name__ == "TrivialAugmentWide" else (size,)
    return dict(step._augmentation_space(bins, *sized))
