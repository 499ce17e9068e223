"""False alarms of the operator check, over torch's own sample inputs for its operators.

    python benchmarks/operators.py [DEVICE] [--workers N]

It needs `expecttest`, which torch's test utilities import.
"""

import argparse
import itertools
import multiprocessing
import os
import warnings

SAMPLES = 6  # of each operator and dtype


def alarms_of(task):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    from gm.environment.flags import STRICT
    from gm.judge.operators import unsound_operators
    from gm.run.options import Options
    from gm.run.runner import Runner
    from gm.tensors.tree import tensors_in

    def forward_and_backward(sample):
        results = [x for x in tensors_in(info(sample.input, *sample.args, **sample.kwargs)) if x.requires_grad]
        inputs = [x for x in tensors_in((sample.input, sample.args)) if x.requires_grad]
        if results and inputs:
            torch.autograd.grad(results, inputs, [torch.ones_like(x) * 0.7 for x in results], allow_unused=True)

    warnings.simplefilter("ignore")
    info, device, calls, found = op_db[task[0]], torch.device(task[1]), 0, {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        if not info.supports_dtype(dtype, device.type):
            continue
        grad = info.supports_autograd and dtype in info.supported_backward_dtypes(device.type)
        try:
            for sample in itertools.islice(info.sample_inputs(device, dtype, requires_grad=grad), SAMPLES):
                run = torch.enable_grad()(lambda sample=sample: forward_and_backward(sample))
                for fault in unsound_operators(Runner(run, (), Options(), device), STRICT):
                    name = f"{fault.operator} {dtype} ({info.name})"
                    found[name] = max(found.get(name, 0), fault.error.over(fault.limit))
                calls += 1
        except Exception:  # a sample that cannot run on its own
            continue
    return calls, found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", default="cpu")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        tasks = [(index, options.device) for index in range(pool.apply(count))]
        results = pool.map(alarms_of, tasks, 4)
    alarms = {name: ratio for _, found in results for name, ratio in found.items()}
    for name, ratio in sorted(alarms.items()):
        print(f"{name}: {ratio:.3g} times its limit")
    print(f"{len(tasks)} operators, {sum(calls for calls, _ in results)} samples, {len(alarms)} alarms")


def count():
    from torch.testing._internal.common_methods_invocations import op_db

    return len(op_db)


if __name__ == "__main__":
    main()
