"""Results as JUnit XML, which CI services show as a list of tests."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gm.report.text import headline, message, printable
from gm.result import Result

_NOT_XML = re.compile("[\ufffe\uffff]")  # all that XML 1.0 forbids and `printable` lets through
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error"}
_FACTS = ("status", "form", "key", "match", "golden", "cause", "step", "phase", "where")


def junit_xml(results: Sequence[Result]) -> bytes:
    """One suite per lane, and one test per case, precision and form, within the schema of Jenkins' xUnit plugin."""
    root, suites = Element("testsuites", name="gm"), dict[str, Element]()
    for result in results:
        name = _text(f"gm.{result.lane}") if result.lane else "gm"
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=name)
        suites[name].append(_test(result, name))
    for element in (root, *suites.values()):
        for attribute, tag in (_COUNTS if element is root else _COUNTS | {"skipped": "skipped"}).items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _test(result: Result, suite: str) -> Element:
    variant = "-".join(filter(None, [result.precision, result.form]))
    name = f"{result.case}[{variant}]" if variant else result.case
    test = Element("testcase", classname=suite, name=_text(name))
    if result.failed:
        tag = "error" if result.status == "error" else "failure"
        outcome = SubElement(test, tag, type=_text(result.cause or result.status), message=_text(_summary(result)))
        outcome.text = _text(message(result))
    elif result.status == "unsupported":
        SubElement(test, "skipped", message=_text(result.message or result.status))
    facts = [f"{name}: {value}" for name in _FACTS if (value := getattr(result, name)) not in (None, "")]
    SubElement(test, "system-out").text = _text(
        "\n".join([headline(result), *facts, *(f"warning: {text}" for text in result.warnings)])
    )
    return test


def _summary(result: Result) -> str:
    return result.in_one_line if result.message and not result.cause else headline(result)


def _text(text: str) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], printable(text))
