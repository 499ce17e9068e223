import sys
import textwrap

import pytest
from sandbox import Sandbox

MODEL = """
import pytest

def model(activation=nn.ReLU):
    return gm.seeded(nn.Sequential(nn.Linear(8, 16), activation(), nn.Linear(16, 4))).eval()
"""


def write_tests(project, text, name="tests/test_it.py"):
    project.cases(MODEL + textwrap.dedent(text), name)


def recorded_names(project):
    return {case["case"] for case in project.gm("status", "--json").json["cases"]}


def test_missing_then_recorded_then_changed(project):
    body = """
    def test_head(golden):
        out = golden.run(model({}), gm.randn(8, 8))
        golden.check(out.softmax(1), name="probabilities")
    """
    write_tests(project, body.format(""))
    assert "MISSING" in project.pytest("--gm-no-candidates").expect(1).out and not project.pending()
    missing = project.pytest().expect(1)
    assert "MISSING tests/test_it.py::test_head" in missing.out and "--gm-regenerate" in missing.out
    assert not recorded_names(project)

    assert "2 written" in project.pytest("--gm-regenerate").expect(0).out
    passing = project.pytest().expect(0).out
    assert "gm: cpu " in passing and "gm: 2 passed, on" in passing

    write_tests(project, body.format("nn.Tanh"))
    assert "model changed, in 1" in project.pytest().expect(1).out
    assert "needs a reason" in project.pytest("--gm-regenerate").expect(1).out
    project.pytest("--gm-regenerate", "--gm-reason", "tanh").expect(0)
    project.pytest().expect(0)
    assert not project.pending()


@pytest.mark.slow
def test_recording_failing_and_a_test_that_is_gone_in_this_process(project, capsys, monkeypatch):
    def run(*flags):
        with project.entered():
            code = pytest.main(["-p", "gm", *flags])
        del sys.modules["test_it"]
        return code, capsys.readouterr().out

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    body = "def test_head(golden):\n    golden.run(model({}), gm.randn(8, 8))"
    write_tests(project, body.format(""))
    code, out = run("--gm-regenerate")
    assert code == 0 and "1 written" in out
    code, out = run()
    assert code == 0 and "gm: 1 passed, on" in out
    write_tests(project, body.format("nn.Tanh"))
    code, out = run()
    assert code == 1 and "model changed, in 1" in out
    (project.root / "tests/test_it.py").unlink()
    assert "gm prune" in project.gm("verify").expect(1).text
    assert "gm prune" in project.gm("verify", "--no-strict").expect(2).text


AWKWARD = """
IDS = ["a/b", "a::b", "a b", "a-b", "A-B", "ü", "名前", "x" * 500, "x" * 501, "..", "con", "a\\\\b", "*"]

@pytest.mark.parametrize("index", range(len(IDS)), ids=IDS)
def test_ids(golden, index):
    golden.check(torch.full((3,), index + 1.0))

class TestOne:
    def test_same(self, golden):
        for scale in (1, 2, 3):
            golden.check(gm.rand(4) * scale)

class TestTwo:
    def test_same(self, gm_golden):
        gm_golden.check(gm.rand(5), name="Logits")
        gm_golden.check(gm.rand(6), name="logits")
"""


@pytest.mark.extras
def test_every_check_gets_its_own_portable_name_under_xdist_and_any_order(project):
    write_tests(project, AWKWARD, "tests/one/test_it.py")
    write_tests(project, "def test_ids(golden):\n    golden.check(torch.ones(7))", "tests/two/test_it.py")
    common = ["--import-mode=importlib"]
    assert "19 written" in project.pytest(*common, "-n", "2", "--gm-regenerate").expect(0).out

    folders = [path.name for path in (project.root / "goldens").iterdir() if not path.name.startswith(".")]
    assert len({name.lower() for name in folders}) == len(recorded_names(project)) == 19
    assert all(len(name) <= 90 and name.isascii() and not set(name) & set('/\\:*?"<>| ') for name in folders)
    assert any(name.startswith("test_it.TestTwo.test_same.logits-") for name in folders)

    assert "gm: 19 passed, on" in project.pytest(*common, "-p", "randomly", "-p", "no:cacheprovider").expect(0).out
    assert (
        "gm: 2 passed, on"
        in project.pytest(*common, "-k", "TestTwo", "--rootdir", "tests/one", "tests/one").expect(0).out
    )
    project.commit("Record")
    clone = project.clone()
    clone.dvc("pull").expect(0)
    assert "up to date" in clone.dvc("status").out


def test_only_passing_tests_record(project):
    write_tests(
        project,
        """
        @pytest.fixture
        def breaks_afterwards():
            yield
            raise RuntimeError

        def test_passes(golden):
            golden.check(torch.ones(3))

        def test_fails_later(golden):
            golden.check(torch.ones(3))
            assert False

        def test_teardown_fails(golden, breaks_afterwards):
            golden.check(torch.ones(3))

        def test_nan(golden):
            golden.check(torch.tensor([1.0, float("nan")]))
        """,
    )
    assert 'allow=("nonfinite",)' in project.pytest("--gm-regenerate").expect(1).out
    assert recorded_names(project) == {"tests/test_it.py::test_passes"}
    assert not project.pending()


@pytest.mark.fresh_processes
def test_a_run_without_goldens_imports_no_torch(recorded):
    recorded.write(
        "test_plain.py",
        """
        import sys

        def test_plain():
            assert not {"torch", "numpy", "dvc", "rich"} & set(sys.modules)
        """,
    )
    out = recorded.run(sys.executable, "-m", "pytest", "-p", "gm", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").expect(0).out
    assert "gm: cpu" in out and "= goldens =" not in out


def test_run_leaves_things_as_one_pass_would(project):
    write_tests(
        project,
        """
        import copy
        import itertools

        class Counting(nn.Linear):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return super().forward(x.relu_())

        def test_state(golden, request):
            net = nn.Sequential(Counting(4, 4), nn.BatchNorm1d(4), nn.Dropout())
            net, x = gm.seeded(net), gm.randn(16, 4)
            twin, before = copy.deepcopy(net), x.clone()
            torch.backends.cuda.matmul.allow_tf32 = True
            torch.manual_seed(1)
            wanted, after = twin(x.clone()), torch.rand(1)
            torch.manual_seed(1)
            got = golden.run(net, x, allow=("stateful", "random"))
            assert torch.equal(got, wanted) and torch.equal(torch.rand(1), after) and torch.equal(x, before)
            gm.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)
            assert net[0].calls == 1 and torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32

        def test_one_pass(golden, request):
            net, calls = model(), itertools.count()  # which gm cannot rewind
            net.register_forward_hook(lambda *_: [next(calls), None][1])
            golden.run(net, gm.randn(32, 8))
            assert next(calls) <= (15 if request.config.option.gm_regenerate else 1)
        """,
    )
    project.pytest("--gm-regenerate").expect(0)
    project.pytest().expect(0)


def test_lookup(recorded):
    write_tests(
        recorded,
        """
        def test_lookup(golden):
            found = golden.lookup("net")
            assert found.match == "exact" and found.key.precision == "fp32" and found.expected.shape == (32, 4)
            assert 0 < found.tolerance.atol < 1e-4
            found.assert_close(found.expected + found.tolerance.atol / 2)

        def test_lookup_fails(golden):
            found = golden.lookup("net")
            found.assert_close(found.expected * 1.001)

        def test_lookup_missing(golden):
            golden.lookup("absent")
        """,
    )
    out = recorded.pytest().expect(1).out
    assert "2 failed, 1 passed" in out and "gm: 1 passed, 1 failed, 1 without a golden" in out


def test_cases_as_tests(project):
    project.net(options='precisions=("fp32", "tf32")')
    project.net("other")
    project.cases('@gm.case(devices=("cuda",))\ndef gpu_only(): ...', "goldens/gpu.py")
    assert "2 passed, 1 skipped" in project.pytest("--gm-cases", "--gm-regenerate", "-n", "2").expect(0).out
    project.net("other", activation="Tanh()")
    project.write("goldens/broken.py", "import no_such_module")
    out = project.pytest("--gm-cases").expect(1).out
    assert "2 failed, 1 passed, 1 skipped" in out and "model changed, in act" in out and "no_such_module" in out
    assert "1 passed, 3 deselected" in project.pytest("--gm-cases", "-k", "net").expect(0).out


def test_the_command_line_covers_goldens_that_tests_own(recorded):
    body = """
    def test_owned(golden):
        golden.run(model({}), gm.randn(8, 8))

    def test_unrelated():
        assert {}
    """
    write_tests(recorded, body.format("", True))
    recorded.pytest("--gm-regenerate").expect(0)
    write_tests(recorded, body.format("nn.Tanh", False))
    results = recorded.gm("verify", "--json").expect(1).results
    assert [(r["case"], r["status"], r["cause"]) for r in results] == [
        ("net", "pass", None),
        ("tests/test_it.py::test_owned", "fail", "model"),
    ]
    assert recorded.gm("regenerate", "*owned", "-m", "tanh", "--json").expect(0).result["status"] == "written"
    write_tests(recorded, "import no_such_module")
    assert "no_such_module" in recorded.gm("verify").expect(1).out
    write_tests(recorded, "def test_renamed(): pass")
    assert "gm prune" in recorded.gm("verify", "--no-strict").expect(0).out


def test_recording_without_init_says_what_to_do(tmp_path):
    box = Sandbox(tmp_path)
    box.git("init")
    write_tests(box, "def test_it(golden):\n    golden.check(torch.ones(2))")
    assert "gm init" in box.pytest("--gm-regenerate").expect(1).out


@pytest.mark.parametrize("flags", [["--gm-reason", "x"], ["--gm-regenerate", "--gm-diverge", "--gm-supersede"]])
def test_flags_that_make_no_sense_are_refused(project, flags):
    assert "--gm-" in project.pytest(*flags).expect(pytest.ExitCode.USAGE_ERROR).err
