"""`upgrade` of what Accelerate's `prepare` returns on XLA."""

from helpers import run_script


def test_upgrade_delivers_on_the_device_and_ends_each_step(tmp_path):
    # In a process of its own, since Accelerate keeps its choice of device.
    script = """
        import logging, warnings
        logging.disable()
        warnings.simplefilter("ignore")
        import torch, torch_xla
        from accelerate import Accelerator
        from torch_xla.debug import metrics
        from helpers import TorchLoader, numbers
        from liveloader import upgrade

        accelerator = Accelerator()
        prepared = accelerator.prepare(TorchLoader(numbers(10), 2))
        assert type(prepared).__name__ == "MpDeviceLoaderWrapper"
        loader, seen, total = upgrade(prepared), [], torch.zeros((), device=accelerator.device)
        for (x,) in loader:
            assert x.device.type == "xla"
            total += x.sum()
            ended = accelerator.gradient_state.end_of_dataloader
            seen.append((len(x), ended, metrics.counter_value("MarkStep")))
            loader.batch_size = 4
        assert seen == [(2, False, 1), (4, False, 2), (4, True, 3)], seen
        assert total.item() == 45
    """
    run_script(tmp_path, script)
