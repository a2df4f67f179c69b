"""DDP, FSDP2 and tensor parallelism, on two local gloo ranks."""

import copy

import torch
import torch.distributed as dist
from support import all_calls, assert_on_kernels, assert_same, small_model, tokens
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from hf_fastnorm import patch_model, report, unpatch_model


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model.model.norm, mesh=mesh)  # a norm that gets its weight only inside its own call
    return fully_shard(model, mesh=mesh)


def trained(model):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(dist.get_rank())
    for _ in range(20):
        batch = torch.randint(3, 100, (2, 8))
        optimiser.zero_grad()
        model.train()(batch, labels=batch).loss.backward()
        optimiser.step()
    return [(each.full_tensor() if isinstance(each, DTensor) else each).detach() for each in model.parameters()]


def check_training(wrap, dtype):
    torch.manual_seed(0)
    base = small_model("llama", dtype)
    expected = trained(wrap(copy.deepcopy(base)))
    for patched in (wrap(patch_model(copy.deepcopy(base))), patch_model(wrap(copy.deepcopy(base)))):
        assert_same(trained(patched), expected)
        assert_on_kernels(patched, "cpu")
        assert all_calls(patched) == {"cpu": 60, "cpu with add": 40, "cpu backward": 100}, all_calls(patched)
        assert all_calls(patched, "loss") == {"torch in pieces": 20, "torch in pieces backward": 20}
        logits = patched(tokens()).logits
        assert_same(unpatch_model(patched)(tokens()).logits, logits)
        assert not report(patched).patched
        assert len(report(patch_model(patched)).patched) == 5


def check_tensor_parallel(mesh):
    def split(model):
        for layer in model.model.layers:
            plan = {
                "mlp.gate_proj": ColwiseParallel(),
                "mlp.up_proj": ColwiseParallel(),
                "mlp.down_proj": RowwiseParallel(),
            }
            plan |= {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {
                "self_attn.o_proj": RowwiseParallel()
            }
            parallelize_module(layer, mesh, plan)
        parallelize_module(model.model.norm, mesh, SequenceParallel())
        head = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        parallelize_module(model.lm_head, mesh, head)
        return model

    torch.manual_seed(0)
    base = small_model("qwen3")
    stock, patched = split(copy.deepcopy(base)), patch_model(split(base))
    with torch.no_grad():
        assert_same(patched(tokens()).logits, stock(tokens()).logits)
    assert "DTensor, not a plain tensor" in report(patched).patched["model.norm"]
    assert_on_kernels(patched.model.layers, "cpu")


def check_a_loss_over_sharded_logits(mesh):
    torch.manual_seed(0)
    base, results = small_model("llama"), []
    for model in (copy.deepcopy(base), patch_model(base)):
        parallelize_module(model.lm_head, mesh, ColwiseParallel(use_local_output=False))
        with loss_parallel():
            loss = model(tokens(), labels=tokens()).loss
            loss.backward()
        results.append((loss.to_local().detach(), model.model.norm.weight.grad))
    assert_same(*results)
    assert all_calls(base, "loss") == {"original code: an operand is a DTensor, not a plain tensor": 1}


def one_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for dtype in (torch.float32, torch.bfloat16):
        check_training(DistributedDataParallel, dtype)
        check_training(lambda model: sharded(model, mesh), dtype)
    check_tensor_parallel(mesh)
    check_a_loss_over_sharded_logits(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)
