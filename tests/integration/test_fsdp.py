"""A packed batch under FSDP2, on two ranks with different numbers of samples."""

from pathlib import Path

import kernels
import torch
import transformers
from model_runs import assert_match, marks_for, one_at_a_time, tokens
from tiny_models import new_model
from torch.distributed.fsdp import fully_shard


def run_rank(rank, store, build):
    model, ids, lengths = new_model("jamba"), tokens("cpu", 12), [[8, 3, 1], [12]]
    want = one_at_a_time(model, ids, lengths[0] + lengths[1])
    kernels.get_local_kernel(build).use_in(model)

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    # A block's projection is a unit of its own, so an extra call on one rank would be unmatched.
    for name, module in reversed(list(model.named_modules())):
        if name.endswith("in_proj") or isinstance(module, transformers.GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)

    positions = marks_for(lengths[rank], "cpu")["position_ids"]
    logits = model(ids[rank, None], position_ids=positions).logits
    (2 * logits.sin().sum()).backward()  # FSDP takes the mean over the ranks.
    got = {name: each.grad.full_tensor() for name, each in model.named_parameters()}
    assert_match(got | {"logits": logits}, want | {"logits": want["logits"][rank, None]})
    torch.distributed.destroy_process_group()


def test_each_sample_gets_what_it_gets_alone(kernel, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", Path(kernel.__path__[0])), nprocs=2)
