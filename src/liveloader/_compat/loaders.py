"""What a copy of another library's loader must reset: torch, timm, PyG, MONAI and torchdata."""

from typing import Any

MULTI_EPOCHS = "timm.data.loader.MultiEpochsDataLoader"
PREFETCH_LOADER = "timm.data.loader.PrefetchLoader"
REPEAT_SAMPLER = "timm.data.loader._RepeatSampler"
THREAD_LOADER = "monai.data.thread_buffer.ThreadDataLoader"
PRIVATE_LOADER = "opacus.data_loader.DPDataLoader"
RUNNING_STATE: dict[str, dict[str, Any]] = {
    "torch.utils.data.dataloader.DataLoader": {
        "_iterator": None,
        "_IterableDataset_len_called": None,
    },
    "torch_geometric.loader.node_loader.NodeLoader": {},
    "torch_geometric.loader.link_loader.LinkLoader": {},
    THREAD_LOADER: {},
    MULTI_EPOCHS: {"iterator": None},
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader": {
        "next_iter_state": None,
        "_initial_iter_for_state_dict": False,
    },
}
"""The classes whose way of iterating is known, each with the attributes to reset in a copy."""
LIGHTNING_RECORDS = ("__pl_", "__dataset")
"""The prefixes of the attributes in which Lightning records a loader's constructor call."""
INNER_LOADER_NAMES = ("base_dataloader", "_dataloader", "dataloader", "loader", "_loader")
"""The attributes in which libraries' wrappers hold the loader that they wrap."""
