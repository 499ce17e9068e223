from xml.etree import ElementTree

import msgspec
import pytest

from gm.cli.reports import write_reports
from gm.report.junit import junit_xml
from gm.result import Result

# What the schema of Jenkins' xUnit plugin, junit-10.xsd, allows of the elements that gm writes: attributes, children.
OUTCOME = {"type", "message"}, set()
ALLOWED = {
    "testsuites": ({"name", "time", "tests", "failures", "errors"}, {"testsuite"}),
    "testsuite": ({"name", "time", "tests", "failures", "errors", "skipped"}, {"testcase", "properties"}),
    "testcase": ({"name", "time", "classname"}, {"skipped", "error", "failure", "system-out", "system-err"}),
    "system-out": (set(), set()),
    **dict.fromkeys(("skipped", "error", "failure"), OUTCOME),
}


def parsed(*results):
    root = ElementTree.fromstring(junit_xml(results))
    for element in root.iter():
        attributes, children = ALLOWED[element.tag]
        assert element.attrib.keys() <= attributes and {child.tag for child in element} <= children
    return root


def test_a_real_failure_has_its_cause_and_its_next_step(recorded):
    recorded.net(activation="GELU()")
    result = msgspec.convert(recorded.gm("verify", "--json").expect(1).result, Result)
    test = parsed(result).find("testsuite/testcase")
    assert test.attrib == {"classname": "gm", "name": "net[fp32]"}
    assert test.find("failure").attrib == {"type": "model", "message": "net: model changed, in act"}
    assert 'gm regenerate net -m "why"' in test.find("failure").text
    assert "golden: goldens/net/baseline.safetensors" in test.find("system-out").text.splitlines()


def test_each_lane_is_a_suite_with_its_own_counts():
    root = parsed(
        Result(case="a", precision="fp32", status="pass", match="exact", warnings=("It checks little.",)),
        Result(case="a", precision="tf32", status="unsupported", message="no GPU"),
        Result(case="a", precision="fp32", status="missing", message="There is no golden.", lane="cu116"),
        Result(
            case="b", precision=None, status="error", message="Traceback\n here", problem="KeyError: 1", lane="cu116"
        ),
    )
    counts = [[e.get(name) for name in ("name", "tests", "failures", "errors", "skipped")] for e in (root, *root)]
    assert counts == [["gm", "4", "1", "1", None], ["gm", "2", "0", "0", "1"], ["gm.cu116", "2", "1", "1", "0"]]
    assert root.find(".//error").get("message") == "KeyError: 1"
    assert "It checks little." in root.find(".//system-out").text


def test_any_character_in_a_name_stays_text():
    every = "".join(map(chr, range(0x10001))) + '"/><testcase name="x">]]>'
    root = parsed(Result(case=every, precision=None, status="fail", cause=every, message=every, lane=every))
    (test,) = root.iter("testcase")
    assert test.get("name").startswith(r"\x00\x01")
    assert test.get("name").endswith('"/><testcase name="x">]]>')


def test_a_report_that_cannot_be_written_is_a_warning(tmp_path, capsys):
    write_reports(None, [], None, tmp_path)
    out, err = capsys.readouterr()
    assert out == ""
    assert f"{tmp_path} was not written" in err
    assert "Give --junit another path." in err


@pytest.mark.parametrize("wrong", [("no-such-case",), ("--cuda", "")])
def test_a_command_that_cannot_run_replaces_the_report_of_an_earlier_one(project, wrong):
    project.net()
    report = project.write("junit.xml", "<testsuites/>")
    project.gm("verify", *wrong, "--junit", report).expect(2)
    assert [(test.get("name"), test[0].tag) for test in ElementTree.parse(report).iter("testcase")] == [("gm", "error")]
