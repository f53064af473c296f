"""8-bit images of any size, and the steps that take more than an index map or a table.

A step draws its parameters for a whole batch in NumPy, and hands them to its family's kernel.
"""

from .._kernels import codes
from .colour import Adjust, Blur, Grey, Jitter
from .dice import Dice, below, normal
from .erasing import Erase
from .geometry import Crop, Flip, Pad, Resize, ResizedCrop
from .images import Images, Picture, Space
from .jpeg import open_picture, with_slack
from .kernels import load_kernel
from .policies import Action, Policy
from .steps import Choice, Size, Step, Steps, maybe
from .warps import Affine, Perspective, Sampling

__all__ = [
    "Action",
    "Adjust",
    "Affine",
    "Blur",
    "Choice",
    "Crop",
    "Dice",
    "Erase",
    "Flip",
    "Grey",
    "Images",
    "Jitter",
    "Pad",
    "Perspective",
    "Picture",
    "Policy",
    "Resize",
    "ResizedCrop",
    "Sampling",
    "Size",
    "Space",
    "Step",
    "Steps",
    "below",
    "codes",
    "load_kernel",
    "maybe",
    "normal",
    "open_picture",
    "with_slack",
]
