import msgspec
import pytest
import torch
from deep_cases import Changed
from runs import training

from gm.config import Project
from gm.report.html import html_page
from gm.result import Result
from gm.store.store import Store
from gm.workflows.plots import EQUAL, UNLIMITED
from gm.workflows.plotting import plots_of


def failure(project, before, after, options="", x="gm.rand(4, 6) + 1"):
    """The result of a case whose function of `x` changes."""
    for expression, command, code in ((before, "regenerate", 0), (after, "verify", 1)):
        project.cases(
            "def bump(x, *at):\n    x = x.clone()\n    x[at] += 1\n    return x\n"
            "class Far:\n    def distance(self, a, b):\n        return float((a - b).abs().max())\n"
            f"@gm.case({options})\ndef net():\n    return (lambda x: {expression}), {x}"
        )
        done = project.gm(command, "--json").expect(code)
    return msgspec.convert(done.result, Result)


def plots(project, result):
    return plots_of(Store(Project.at(project.root)), result)


def over(plot):
    return sum(count for level, count in plot.histogram.items() if level > 0)


def hot_cells(plot):
    return [(i, j) for i, row in enumerate(plot.heat_map.rows) for j, level in enumerate(row) if level > 0]


@pytest.mark.parametrize("options", ["", "tolerance={'atol': 2e-4}"])
def test_the_histogram_counts_what_the_verdict_counts(project, options):
    result = failure(project, "x * 3", "x * 3 + torch.logspace(-8, -2, 24).view(4, 6)", options)
    (plot,) = plots(project, result).plots
    assert 0 < over(plot) == result.differences[0].count < 24
    assert sum(plot.histogram.values()) == 24


@pytest.mark.parametrize(
    ("shape", "at", "cell", "axes"),
    [
        ((4, 6), (2, 5), (2, 5), ("dim 0 (4)", "dim 1 (6)")),
        ((1, 1280), (0, 1279), (0, 127), ("", "dim 1 (1,280)")),
        ((2, 3, 128, 16), (1, 2, 101, 7), (50, 7), ("dim 2 (128)", "dim 3 (16)")),
        ((5, 2, 3, 3), (4, 1, 0, 2), (4, 11), ("dim 0 (5)", "dims 1 to 3 (18)")),
    ],
)
def test_one_bad_element_shows_in_its_place(project, shape, at, cell, axes):
    (plot,) = plots(project, failure(project, "x * 3", f"bump(x * 3, *{at})", x=f"gm.rand{shape}")).plots
    assert hot_cells(plot) == [cell]
    assert (plot.heat_map.down, plot.heat_map.across) == axes
    assert plot.histogram[EQUAL] == torch.Size(shape).numel() - 1


def test_integers_and_scalars(project):
    result = failure(project, "[x.long(), x.sum(), x]", "[bump(x.long(), 0), x.sum() + 1, x]")
    integers, scalar = plots(project, result).plots
    assert integers.histogram == {EQUAL: 18, UNLIMITED: 6}
    assert (scalar.path, over(scalar), scalar.heat_map) == ("1", 1, None)


def test_unordered_rows_are_lined_up_first(project):
    result = failure(project, "x * 30", "bump(x * 30, 1, 2).flip(0)", "compare=gm.Unordered()")
    assert hot_cells(plots(project, result).plots[0]) == [(1, 2)]


def test_a_choice_shows_its_scores(project):
    pair = "dict(picks={0}.argmax(1), logits={0})"
    options = "compare={'picks': gm.Choices(scores='logits')}"
    (plot,) = plots(project, failure(project, pair.format("x"), pair.format("bump(x, 3, 0)"), options)).plots
    assert (plot.path, hot_cells(plot)) == ("logits", [(3, 0)])


def test_a_sketch_shows_what_it_keeps(project):
    result = failure(project, "x * 3", "x * 3.1", "compare=gm.Sketch()", x="gm.rand(100, 100)")
    assert {plot.path for plot in plots(project, result).plots} == {"sample", "projections"}


def test_boxes_are_matched_in_any_order(project):
    table = "dict(boxes=x[{0}, :4].cumsum(1), scores=x[{0}, 4], labels=torch.tensor({0}))"
    (plot,) = plots(project, failure(project, table.format([0, 1, 2]), table.format([3, 1, 0]))).plots
    labels = [sorted(box.label for box in group.best) for group in msgspec.structs.astuple(plot.boxes)]
    assert labels == [["0", "1"], ["2"], ["3"]]
    assert plot.histogram == {EQUAL: 2, UNLIMITED: 1}


@pytest.mark.parametrize(
    ("after", "options", "words"),
    [("x / 0", "", "left no candidate"), ("x + 1", "compare=Far()", "not compared element by element")],
)
def test_a_failure_without_plots_says_why(project, after, options, words):
    assert words in plots(project, failure(project, "x * 3", after, options)).absent


def test_a_candidate_that_is_gone_is_named(project):
    result = failure(project, "x * 3", "x * 4")
    project.pending()[0].unlink()
    assert "cannot be read" in plots(project, result).absent


def test_the_image_that_differs_most_is_shown_with_its_difference(project):
    result = failure(project, "x", "bump(x, 1, 0, 299, 7)", x="gm.rand(2, 3, 300, 20)")
    images = plots(project, result).plots[0].images
    assert (images.index, images.count, images.height, images.width) == (1, 2, 100, 7)
    assert images.difference.count(255) == 3 and images.difference.index(255) == 3 * (99 * 7 + 2)
    assert html_page([result], lambda _: plots(project, result)).count(b'alt="difference"') == 1


@pytest.mark.slow
@pytest.mark.extras
def test_a_run_has_its_curve_and_its_first_bad_step(project, monkeypatch):
    result = msgspec.convert(Changed(project, monkeypatch, training).result("late"), Result)
    found = plots(project, result)
    assert (found.curve.label, list(found.curve.actual)) == ("loss", [0, 1, 2, 3, 4])
    assert [ratio > 1 for ratio in found.step_ratios] == [False, False, False, True, True]
    assert html_page([result], lambda _: found).count(b">step 3</text>") == 2
