"""Under pytest a pass says what it is worth, and the deep checks can be switched."""

TESTS = """
import os

GAIN = float(os.environ.get("GAIN", 1))

def test_values(golden):
    golden.check(gm.randn(8, 32).bfloat16())

def test_model(golden):
    layer = gm.seeded(nn.Linear(32, 32))
    golden.run(lambda x: (layer(x) * GAIN).bfloat16(), gm.randn(8, 32))
"""


def test_blunt_checks_warn_and_flags_override(project):
    project.cases(TESTS, "test_it.py")
    recorded = project.pytest("--gm-regenerate").expect(0).out
    assert recorded.count("This check is blunt") == 1 and "gm has only the values" in recorded
    assert "in float64" in project.pytest(GAIN="1.002").expect(1).out
    assert project.pytest("--gm-no-deep", GAIN="1.002").expect(0).out.count("This check is blunt") == 2
    assert "in float64" in project.pytest("--gm-deep", GAIN="1.00002").expect(1).out
    assert "not both" in project.pytest("--gm-deep", "--gm-no-deep").expect(4).err
