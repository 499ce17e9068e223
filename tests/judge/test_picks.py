"""Code whose only way to a floating-point result is through an index, a gate or a quantiser."""

import pytest
import torch
from deep_cases import verdict
from torch import nn
from torch.nn import functional as F

import gm


def nearest(z, table):
    return table[torch.cdist(z, table).argmin(-1)]


def written_out(z, table):
    return table[(z[:, None] - table).square().sum(-1).argmin(-1)]


def hard(soft):
    return F.one_hot(soft.argmax(-1), soft.shape[-1]).to(soft.dtype)


PICKS = {
    "rows": lambda z, table: table[z.argmax(-1)],
    "retrieval": lambda z, table: table[(z @ table.T).topk(3).indices].mean(1),
    "nearest": nearest,
    "straight through": lambda z, table: z + (written_out(z, table) - z).detach(),
    "one-hot": lambda z, table: (hard(soft := z.softmax(-1)) - soft.detach() + soft) @ table,
    "cancelled": lambda z, table: (hard(z) + (z - z.detach())) @ table,
    "length": lambda z, table: table[:6] * (torch.arange(8) < 4 * z[:, :1] + 4),
    "maximum": lambda z, table: (z == z.amax(-1, keepdim=True)).float() @ table,
    "pool": lambda z, table: table[F.max_pool1d(z[None], 4, return_indices=True)[1]],
    "nonzero": lambda z, table: table[z.relu().nonzero()[:, 1]],
    "gate": lambda z, table: table[:6] * (z > 0.3),
    "quantiser": lambda z, table: (z * 2).round() / 2 @ table,
    "NumPy": lambda z, table: table[z.cpu().numpy().argmax(-1)],
    "Python": lambda z, table: table[int(z[0].argmax())],
    "branch": lambda z, table: table if z.max().item() > 0.1 else -table,
}


def case_of(pick, *, yields=False):
    """`pick` is given the change. A number is a gain inside the encoder."""

    def build(change):
        encoder, table = gm.seeded(nn.Sequential(nn.Linear(16, 8), nn.Tanh())), gm.randn(8, 8)
        gain = change[-1] if isinstance(change, tuple) else change if isinstance(change, float) else 1
        encoder[1].forward = lambda x: gain * x.tanh()

        @torch.no_grad()
        def run(x):
            return pick(encoder(x), table, change)

        def steps(x):
            yield from (run(x + step) for step in range(3))

        return steps if yields else run, gm.randn(6, 16)

    return build


@pytest.mark.parametrize("name", PICKS)
def test_a_change_that_tips_no_pick_fails(changed, name):
    case = changed(case_of(lambda z, table, _: PICKS[name](z, table)))
    healthy = case.result(False)
    assert (healthy["status"], healthy["checks"], healthy["sees"] < 1e-4) == ("pass", ["output"], True)
    assert case.result(1.0005, "--no-deep")["status"] == "pass"
    assert verdict(case.result(1.0005)) == ("fail", "model", "1")


def rewritten(z, table, change):
    if change == "slightly":
        return table[(torch.cdist(z, table) + 0.001 * table[:, 0]).argmin(-1)]
    if change == "squared" or isinstance(change, tuple):
        return written_out(z, table)
    return nearest(z, table)


@pytest.mark.parametrize("yields", [False, True])
def test_scores_of_another_kind_pass_only_if_the_modules_are_as_they_were(changed, yields):
    case = changed(case_of(rewritten, yields=yields))
    squared = case.result("squared")
    assert (squared["status"], squared["sees"]) == ("pass", None) and "another kind" in squared["warnings"][0]
    assert verdict(case.result(("squared", 1.0005))) == ("fail", "model", "1")
    assert verdict(case.result("slightly"))[:2] == ("fail", "model")


BUGS = {
    "the worst code is the second": lambda d: (d**2).scatter(-1, d.argmax(-1, True), d.amin(-1, True) ** 2 + 1e-3),
    "a code is lost": lambda d: d[:, :-1],
}


@pytest.mark.parametrize("name", BUGS)
def test_scores_that_rank_the_losers_otherwise_fail(changed, name):
    def pick(z, table, change):
        distances = torch.cdist(z, torch.cat([table, table[:1] + 9]))
        return table[(BUGS[name](distances) if change else distances).argmin(-1)]

    case = changed(case_of(pick))
    assert case.result(True, "--no-deep")["status"] == "pass"
    assert verdict(case.result()) == ("fail", "model", "(picks)")


def test_a_detour_through_numpy_may_go(changed):
    case = changed(case_of(lambda z, _, change: z * 2 if change else torch.from_numpy(z.numpy() * 2)))
    assert case.result()["status"] == "pass"


def test_recording_such_scores_takes_a_reason_and_checks_them_again(changed):
    case = changed(case_of(rewritten))
    case.use("squared").gm("regenerate").expect(1)
    case.project.gm("regenerate", "-m", "Squared distances").expect(0)
    result = case.result("squared")
    assert (result["status"], result["warnings"], result["sees"] < 1e-4) == ("pass", [], True)


SHOWN = {
    "mask": (lambda z, table: z * (z.abs() > 0.5), lambda z, table: F.hardshrink(z)),
    "router": (
        lambda z, table: ((top := z.topk(2)).values.softmax(-1)[..., None] * table[top.indices]).sum(1),
        lambda z, table: (F.normalize((top := z.softmax(-1).topk(2)).values, 1)[..., None] * table[top.indices]).sum(1),
    ),
    "logs": (lambda z, table: [z.norm().item(), z.cpu().numpy(), z][-1], lambda z, table: z),
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_decision_by_what_the_result_shows_has_no_scores(changed, name):
    case = changed(case_of(lambda z, table, change: SHOWN[name][change](z, table)))
    result = case.result(True, "--deep")
    assert (result["status"], result["warnings"]) == ("pass", [])
