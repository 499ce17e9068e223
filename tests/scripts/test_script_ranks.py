"""Scripts on two processes, against the golden of one."""

import pytest
from runs import place

pytestmark = [pytest.mark.slow, pytest.mark.extras]
TRAIN = """
import os, sys
import torch
from torch import distributed as dist, nn

words, rank, size = sys.argv[1:], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group("gloo")
if rank and "dies" in words:
    raise ValueError("no data on this rank")
if "unseeded" not in words:
    torch.manual_seed(0)
model = net = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 11))
if "ddp" in words:
    model = nn.parallel.DistributedDataParallel(net)
    if "fp16" in words:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        model.register_comm_hook(None, fp16_compress_hook)
if "fsdp" in words:
    from torch.distributed.fsdp import fully_shard
    fully_shard(net[1]), fully_shard(net)
if "flat" in words:
    from torch.distributed.fsdp import FullyShardedDataParallel
    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for x in torch.randint(11, (3, 4, 6)):
    y = x.roll(-1, 1).masked_fill(torch.arange(6) > torch.arange(4)[:, None], -100)
    tokens, (x, y) = (y >= 0).sum(), (each.chunk(size)[rank] for each in (x, y))
    loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
    (loss / ((y >= 0).sum() if "own tokens" in words else tokens if "sum" in words else tokens / size)).backward()
    for weight in net.parameters() if "by hand" in words else ():
        dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    model(x)
if size > 1:
    dist.destroy_process_group()
"""


def test_parallel_scripts_are_held_to_the_golden_of_one_process(project, check):
    project.write("train.py", TRAIN)
    check("train.py", records=True)
    healthy = [["ddp"], ["fsdp"], ["flat"], ["by hand", "sum"]]
    faults = [["ddp", "own tokens"], ["by hand"], [], ["ddp", "fp16"], ["by hand", "sum", "unseeded"]]
    results = check("train.py", forms=[["ranks", *each] for each in (*healthy, *faults)])[1:]
    assert [(each["status"], each["warnings"]) for each in results[:4]] == [("pass", ())] * 4
    phases = ["backward", "update", "update", "backward"]
    assert [place(each) for each in results[4:8]] == [("fail", "form", 0, phase) for phase in phases]
    assert place(results[8])[:3] == ("fail", "form", 0)
    assert ["all-reduce" in each["diagnosis"]["summary"] for each in results[4:8]] == [False, False, True, False]


def test_one_process_is_held_to_the_golden_of_several(project, check):
    project.write("train.py", TRAIN)
    assert check("train.py", "ranks", "by hand", "sum", records=True)["status"] == "written"
    assert check("train.py")["status"] == "pass"


def test_a_rank_that_fails_is_named_while_the_other_waits(project, check):
    project.write("train.py", TRAIN)
    result = check("train.py", "ranks", "ddp", "dies")
    assert result["message"].startswith("Rank 1 of train.py ended with exit code 1.")
    assert "no data on this rank" in result["message"]


def test_a_rank_that_is_stopped_is_not_left_out(project, check):
    project.write(
        "late.py",
        """
        import atexit, os, time, torch
        torch.nn.Linear(4, 4)(torch.ones(2, 4))
        atexit.register(os._exit, 3) if os.environ["RANK"] == "1" else time.sleep(600)
        """,
    )
    result = check("late.py", "ranks")
    assert (result["status"], result["message"].startswith("Rank 0 of late.py was stopped")) == ("error", True)
