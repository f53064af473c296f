"""A real run of Ray Train, with two workers on this machine."""

from helpers import start_script

SCRIPT = """
    import os, pytest, ray, torch
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model

    def loop():
        from liveloader import DataLoader
        from trainers import everyones, labelled

        def make():
            return DataLoader(labelled(41), 4, True, distributed=True, with_info=True)

        with pytest.warns(UserWarning, match="Ray replaces this loader.*add_dist_sampler=False"):
            prepare_data_loader(make())

        net, loader, seen = prepare_model(torch.nn.Linear(1, 1)), make(), []
        optimiser = torch.optim.SGD(net.parameters(), 1e-6)
        for step, ((x, y), info) in enumerate(prepare_data_loader(loader, add_dist_sampler=False)):
            net(x[:, None].float())[info.mask].sum().backward()
            optimiser.step()
            seen.append(list(zip(x[info.mask].tolist(), y[info.mask].tolist())))
            if step == 1:
                state = loader.state_dict(after=info)
            if step == 2:
                loader.relabel(range(41), 1)
                loader.sync()
        items = [[item for item, _ in batch] for batch in seen]
        assert sorted(everyones(sum(items, []))) == list(range(41))
        # The wrapper reads one batch ahead.
        assert [{label for _, label in batch} for batch in seen[:5]] == [{0}] * 4 + [{1}]
        assert loader.report().path == "fused"

        (loader := make()).load_state_dict(state)
        assert [x[info.mask].tolist() for (x, _), info in loader] == items[2:]
        open(os.path.join(FOLDER, f"done-{ray.train.get_context().get_world_rank()}"), "w").close()

    FOLDER = os.getcwd()
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        TorchTrainer(
            loop,
            torch_config=TorchConfig(backend="gloo"),
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=FOLDER),
        ).fit()
    finally:
        ray.shutdown()
"""
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on the loopback address alone
}


def test_two_workers(tmp_path):
    with start_script(tmp_path, SCRIPT, env=OFFLINE) as process:
        try:
            _, errors = process.communicate(timeout=170)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
