"""Each private name of torch and Accelerate that we rely on still does what `runtime/compat.py` says."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import PartialState
from ranks import Job
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader

from accel_train.runtime import compat

PACKAGE = Path(compat.__file__).parents[1]


def private_names(source):
    """Names with a leading underscore that a module reaches into something else for."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        else:
            continue
        yield from (name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name))


def test_no_other_file_uses_a_private_name_of_a_library():
    sources = [path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "compat.py"]
    our_own = {name for source in sources for name in re.findall(r"(?:def |self\.)(_\w+)", source)}
    our_own -= set(private_names(Path(compat.__file__).read_text()))
    named_tuples = {"_fields", "_replace", "_asdict"}
    our_text = {"_spec", "_baseline", "_ema", "_by_", "_stored_only_if_set", "_nests_datasets"}
    of_others = {"_core", "_exit"}  # NumPy's as pickles name it, and Python's public os._exit
    used = {name for source in sources for name in private_names(source)}
    assert used - our_own - named_tuples - our_text - of_others == set()
    assert {"_shared_state", "_buffers", "_python_dispatch", "_orig_mod"} <= set(
        private_names(Path(compat.__file__).read_text())
    )


def test_the_norms_share_a_base():
    assert all(issubclass(kind, compat.Norm) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm1d))
    assert not issubclass(nn.LayerNorm, compat.Norm)


def test_what_wrappers_and_extra_state_add_to_names():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    wrapped = torch.compile(nn.Sequential(checkpoint_wrapper(nn.PReLU())))
    [(name, _)] = wrapped.named_parameters()
    assert [segment for segment in name.split(".") if segment not in compat.WRAPPER_SEGMENTS] == ["0", "weight"]
    assert list(dict(wrapped.named_children())) == [compat.COMPILED_CHILD]
    assert list(Stateful().state_dict()) == [compat.EXTRA_STATE]


def test_the_table_of_buffers_is_the_live_one():
    norm = nn.BatchNorm1d(2)
    compat.own_buffers(norm)["running_mean"] = ones = torch.ones(2)
    assert norm.running_mean is ones and vars(norm)[compat.BUFFER_TABLE] is compat.own_buffers(norm)
    assert vars(nn.Dropout()).keys() - compat.MODULE_BOOKKEEPING == {"training", "p", "inplace"}


def test_writes_are_counted():
    tensor = torch.zeros(2)
    before = compat.write_count(tensor)
    tensor.sum()
    assert compat.write_count(tensor) == before
    tensor[:1].add_(1)
    assert compat.write_count(tensor) > before


@pytest.mark.parametrize("weight", [0.25, torch.tensor(0.25)])
def test_operations_on_lists(weight):
    tensors = [torch.zeros(1), torch.zeros(2)]
    compat.copy_each(tensors, [torch.ones(1), torch.full((2,), 2.0)])
    compat.multiply_each(tensors, torch.tensor(4.0))
    compat.lerp_each(tensors, [torch.zeros(1), torch.zeros(2)], weight)
    assert [tensor.tolist() for tensor in tensors] == [[3], [6, 6]]


def test_operators_are_seen_with_what_they_write():
    class Watching(compat.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func] = compat.written_arguments(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    seen, a, b, weight = {}, torch.zeros(1), torch.ones(1), torch.tensor(0.5)
    with Watching():
        a.item()
        torch.add(a, a, out=b)
        compat.lerp_each([a], [b], 0.5)
        compat.lerp_each([a], [b], weight)
    assert all(isinstance(operator, compat.Operator) for operator in seen)
    assert seen[compat.READ_SCALAR] == [] and seen[torch.ops.aten.add.out][0] is b
    assert seen[compat.LERP_EACH_BY_NUMBER][0][0] is a and seen[compat.LERP_EACH_BY_TENSORS][0][0] is a


@pytest.mark.parametrize("skip", [False, True])
def test_a_fused_optimizer_obeys_the_flag(skip):
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True)
    compat.fused_step_unless(optimizer, torch.tensor(skip))
    assert (weight.item(), optimizer.state[weight]["step"].item()) == pytest.approx((1, 0) if skip else (0.5, 1))
    assert not hasattr(optimizer, "found_inf")


def test_workers_are_killed():
    iterator = iter(DataLoader(range(100), num_workers=1))
    compat.kill_workers(iterator)
    [worker] = iterator._workers
    worker.join(60)
    assert not worker.is_alive()


def test_a_gradient_can_be_kept_from_a_tensors_hooks():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda gradient: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda tensor: seen.append("after"))
    with compat.without_gradient_hooks([weight]):
        weight.backward(torch.ones(1))
    assert not seen
    weight.backward(torch.ones(1))
    assert (seen, weight.grad.item()) == (["before", "after"], 2)


def with_two_states():
    states, precisions = [compat.SeparateState(), compat.SeparateState()], []
    for state, precision in zip(states, ("bf16", "no"), strict=True):
        with state.swapped_in():
            accelerator = Accelerator(cpu=True, mixed_precision=precision)
            precisions.append(accelerator.mixed_precision)
    assert not PartialState._shared_state
    states[0].share_ranks()
    assert PartialState._shared_state["num_processes"] == 1
    with states[1].swapped_in():
        compat.forget_optimizer(accelerator, accelerator.prepare(torch.optim.SGD(nn.PReLU().parameters())))
        accelerator.save_state("state")
    return precisions


def test_accelerators_can_be_kept_apart_and_can_forget_an_optimizer():
    assert Job(with_two_states).results() == [["bf16", "no"]]
    assert not list(Path("state").glob("optimizer*"))


@pytest.mark.parametrize("make", [lambda module: module, torch.jit.script])
def test_the_tables_of_members_can_be_listed_and_refilled(make):
    net = make(nn.Sequential(nn.PReLU()))
    [child] = net.children()
    weight, tables = child.weight, compat.own_members(net) + compat.own_members(child)
    entries = [dict(table) for table in tables]
    assert list(map(id, compat.listed(tables))) == [id(child), id(weight)]
    child.weight = nn.Parameter(torch.ones(1))
    assert compat.listed(tables)[1] is not weight
    for table, members in zip(tables, entries, strict=True):
        compat.refill(table, members)
    assert child.weight is weight


def test_load_hooks_are_seen():
    hooked = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert compat.has_load_hooks(hooked) and compat.has_load_hooks(torch.ao.quantization.FakeQuantize())
    assert not compat.has_load_hooks(nn.Linear(2, 2)) and not compat.has_load_hooks(nn.BatchNorm1d(2))


def test_sparse_entries_are_not_coalesced():
    indices, values = compat.sparse_entries(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def among_ranks():
    rank, norm = Accelerator(cpu=True).process_index, nn.BatchNorm1d(1).eval()
    norm.running_mean.fill_(rank), norm.running_var.fill_(rank + 1)
    compat.keep_from_ddp(norm, ["running_mean"])
    nn.parallel.DistributedDataParallel(norm)(torch.ones(2, 1))

    def refuse(*args, **kwargs):
        raise LookupError

    one = torch.ones(1)
    gathers = [lambda: dist.all_gather([one, one], one), lambda: dist.all_gather_into_tensor(torch.ones(2), one)]
    for call in [*gathers, dist.barrier, lambda: dist.all_reduce(one), lambda: dist.broadcast(one, 0)]:
        with compat.collectives_replaced(refuse, only_gathers=call in gathers), pytest.raises(LookupError):
            call()
    with compat.collectives_replaced(refuse, only_gathers=True):
        dist.all_reduce(one)
    compat.rendezvous_store().add("visits", 1)
    dist.barrier()
    return norm.running_mean.item(), norm.running_var.item(), one.item(), compat.rendezvous_store().add("visits", 0)


def test_ignored_buffers_replaced_collectives_and_the_store():
    assert Job(among_ranks, count=2).results() == [(0, 1, 2, 2), (1, 1, 2, 2)]
