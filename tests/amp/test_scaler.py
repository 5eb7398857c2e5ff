import pickle

import pytest
import torch

import fusewire as fw
from tests.support.training import assert_identical, give_gradients, parameters, snapshot

SMALL = ((7, 3), (40,))


def train(scaler, optimizer, params, steps, unscale=False, clip=None, first=0):
    """Overflows are injected on seeded steps. Returns the scales and the steps that were skipped."""
    scales, skipped = [], []
    scaler.scale(torch.ones((), device=params[0].device))
    for step in range(first, first + steps):
        give_gradients(params, step, scaler.get_scale())
        if step * 7 % 23 < 3:
            params[-1].grad.view(-1)[-1] = (torch.nan, torch.inf)[step % 2]
        before = params[0].detach().clone()
        if unscale:
            scaler.unscale_(optimizer)
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(params, clip)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        skipped += [step] * torch.equal(params[0], before)
    return scales, skipped


@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_500_steps_with_overflows_follow_torch(backend):
    ours, theirs = parameters(backend.device, shapes=SMALL), parameters(backend.device, shapes=SMALL)
    with backend.proves_kernels_ran(5 * 500, on_cpu=2 * 500 + 400):
        found = train(
            fw.amp.GradScaler(backend.device, growth_interval=5), fw.optim.AdamW(ours, max_grad_norm=1.0), ours, 500
        )
    expected = train(
        torch.amp.GradScaler(backend.device, growth_interval=5), torch.optim.AdamW(theirs), theirs, 500, True, 1.0
    )
    assert found == expected
    assert len(found[1]) > 50
    assert len(set(found[0])) > 3
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(
    ("scaler_class", "optimizer_class", "plain_class"),
    [
        (fw.amp.GradScaler, fw.optim.AdamW, torch.optim.AdamW),
        (torch.amp.GradScaler, fw.optim.AdamW, torch.optim.AdamW),
        (fw.amp.GradScaler, lambda params: torch.optim.AdamW(params, fused=True), torch.optim.AdamW),
        (fw.amp.GradScaler, torch.optim.SGD, torch.optim.SGD),
    ],
    ids=["ours", "torch's scaler", "torch's fused AdamW", "SGD"],
)
def test_scalers_and_optimizers_mix(scaler_class, optimizer_class, plain_class, unscale, backend):
    ours, theirs = parameters(backend.device, shapes=SMALL), parameters(backend.device, shapes=SMALL)
    found = train(scaler_class(backend.device, growth_interval=2), optimizer_class(ours), ours, 9, unscale)
    assert found == train(torch.amp.GradScaler(backend.device, growth_interval=2), plain_class(theirs), theirs, 9)
    torch.testing.assert_close(ours, theirs)


def test_accumulation_with_two_optimizers(backend):
    def run(scaler_class, adamw):
        a, b = parameters(backend.device, shapes=SMALL)
        scaler, optimizers = scaler_class(backend.device), (adamw([a]), torch.optim.SGD([b], 0.1))
        for step in range(3):
            for part in (1, 2):
                scaler.scale(
                    (a * part).sin().sum() * (torch.inf if step == 1 else 1) + (b * part).cos().sum()
                ).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        return a, b, scaler.get_scale()

    torch.testing.assert_close(run(fw.amp.GradScaler, fw.optim.AdamW), run(torch.amp.GradScaler, torch.optim.AdamW))


def test_sparse_gradients_with_an_optimizer_that_takes_them():
    embedding, scaler = torch.nn.Embedding(5, 2, sparse=True), fw.amp.GradScaler("cpu")
    before = embedding.weight.detach().clone()
    scaler.scale(embedding(torch.tensor([1, 1])).sum()).backward()
    scaler.step(torch.optim.SGD(embedding.parameters(), 0.5))
    torch.testing.assert_close((before - embedding.weight)[:, 0], torch.eye(5)[1])


def test_disabled():
    scaler, params = fw.amp.GradScaler("cpu", enabled=False), parameters("cpu", shapes=SMALL)
    assert train(scaler, fw.optim.AdamW(params), params, 2, unscale=True, first=1) == ([1.0, 1.0], [])
    assert scaler.state_dict() == {}


def test_backoff_interval_and_floor_survive_saving(backend):
    def overflow(scaler):
        (param,) = parameters(backend.device, shapes=[(2,)])
        scaler.scale(param.sum() * torch.inf).backward()
        scaler.step(fw.optim.AdamW([param]))
        scaler.update()
        return scaler.get_scale()

    scaler, loaded = (
        fw.amp.GradScaler(backend.device, 8.0, backoff_interval=2, min_scale=3.0),
        fw.amp.GradScaler(backend.device),
    )
    assert overflow(scaler) == 8
    loaded.load_state_dict(scaler.state_dict())
    for each in (loaded, pickle.loads(pickle.dumps(scaler)), scaler):
        assert [overflow(each) for _ in range(5)] == [4, 4, 3, 3, 3]


@pytest.mark.parametrize(
    ("first", "second"), [(fw.amp.GradScaler, torch.amp.GradScaler), (torch.amp.GradScaler, fw.amp.GradScaler)]
)
def test_state_dicts_go_both_ways(first, second):
    params = parameters("cpu", shapes=SMALL)
    optimizer, before, after = fw.optim.AdamW(params), first("cpu", growth_interval=4), second("cpu")
    train(before, optimizer, params, 3)
    after.load_state_dict(before.state_dict())
    assert after.state_dict() == before.state_dict()
    assert train(after, optimizer, params, 8, first=3) == train(before, optimizer, params, 8, first=3)


@pytest.mark.parametrize(
    "change", [{"growth_interval": 0}, {"scale": float("nan")}, {"_growth_tracker": -1}, None], ids=str
)
def test_a_bad_state_dict_changes_nothing(change):
    scaler = fw.amp.GradScaler("cpu")
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=next(iter(change)) if change else "lacks scale"):
        scaler.load_state_dict(before | {"growth_factor": 3.0} | change if change else {})
    assert scaler.state_dict() == before


def test_a_second_step_before_update_is_refused():
    params, scaler = parameters("cpu", shapes=SMALL), fw.amp.GradScaler("cpu")
    optimizer = fw.optim.AdamW(params)
    scaler.scale(params[0].sum()).backward()
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)


def whole_update(optimizer_class, params, **settings):
    optimizer, scaler = (
        optimizer_class(params, max_grad_norm=1.0, **settings),
        fw.amp.GradScaler(params[0].device.type, growth_interval=2),
    )
    scaler.scale(torch.ones((), device=params[0].device))
    return optimizer, scaler, lambda: (scaler.step(optimizer), scaler.update())


@pytest.mark.parametrize(("optimizer_class", "launches"), [(fw.optim.AdamW, 5), (fw.optim.StableAdamW, 6)])
def test_launches_do_not_grow_with_the_tensors(optimizer_class, launches, triton_backend):
    params = parameters(triton_backend.device, shapes=[(3,)] * 30)
    give_gradients(params, 0)
    update = whole_update(optimizer_class, params)[2]
    update()
    assert len(triton_backend.launches) == launches
    if not triton_backend.interpreted:
        give_gradients(params, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            update()
            torch.cuda.synchronize()
        on_device = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        assert len([name for name in on_device if not name.startswith("Memcpy")]) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "reference"])
@pytest.mark.parametrize("optimizer_class", [fw.optim.AdamW, fw.optim.StableAdamW])
def test_the_host_runs_far_ahead_and_never_waits(optimizer_class, name):
    def run(ahead):
        params = parameters("cuda")
        optimizer, _, update = whole_update(optimizer_class, params)
        grads = [
            (give_gradients(params, step), [param.grad for param in params])[1]
            for step in range(80 if name == "triton" else 3)
        ]
        torch.cuda._sleep(int(5e8) * ahead)
        for step, step_grads in enumerate(grads):
            torch.cuda.set_sync_debug_mode("error")
            try:
                for param, grad in zip(params, step_grads, strict=True):
                    param.grad = grad
                optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
                update()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            if not ahead:
                torch.cuda.synchronize()
        return snapshot(optimizer)

    with fw.backend(name):
        assert_identical(run(False), run(True))


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer_class", [fw.optim.AdamW, fw.optim.StableAdamW])
def test_a_cuda_graph_replays_through_an_overflow(optimizer_class):
    def run(graphed):
        params, rate = parameters("cuda"), torch.tensor(0.01, device="cuda")
        optimizer, scaler, update = whole_update(optimizer_class, params, lr=rate)
        give_gradients(params, 0)
        update()
        give_gradients(params, 1)
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                update()
            update = graph.replay
        scales = []
        for step in range(5):
            rate.mul_(0.9)
            params[-1].grad[-1, -1] = torch.nan if step == 2 else step
            update()
            scales.append(scaler.get_scale())
        return snapshot(optimizer), scales

    found = run(True)
    assert found[1] == [2**17, 2**17, 2**16, 2**16, 2**17]
    assert_identical(found, run(False))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GB")
    param = torch.zeros(2**31 + 9000, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[-4:] = 1
    optimizer = fw.optim.AdamW([param], 0.5, max_grad_norm=10.0)
    optimizer.step()
    found = param[-5:].tolist(), optimizer.grad_norm.item()
    del param, optimizer
    torch.cuda.empty_cache()
    assert found == ([0, -0.5, -0.5, -0.5, -0.5], 2)


def test_a_closure_of_none_is_no_closure():
    param = torch.ones(3, requires_grad=True)
    optimizer, scaler = fw.optim.AdamW([param], 0.5), fw.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer, None)
    assert (param < 0.6).all()
