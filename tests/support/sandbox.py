"""A real project in a temporary folder, driven as a user would drive it."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import msgspec
import typer
from typer.testing import CliRunner

from gm.cli import app

SSE = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
HEADER = "import torch\nfrom torch import nn\n\nimport gm\n\n"
NET = """
@gm.case({options})
def {name}():
    layers = OrderedDict(first=nn.Linear(8, 16), act=nn.{activation}, last=nn.Linear(16, 4))
    return gm.seeded(nn.Sequential(layers), seed={seed}).eval(), gm.randn(32, 8)
"""


@functools.cache
def command_line():
    """Typer would build it for each call, which takes longer than most of gm's commands."""
    return typer.main.get_command(app)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def results(self):
        return self.json["results"]

    @property
    def result(self):
        (only,) = self.results
        return only

    def expect(self, code):
        assert self.code == code, self.text
        return self


@dataclass
class Sandbox:
    root: Path

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def cases(self, text, name="goldens/cases.py"):
        """Write a case file or a test file, with torch, nn and gm imported."""
        return self.write(name, HEADER + textwrap.dedent(text))

    def net(self, name="net", activation="ReLU()", seed=0, options=""):
        text = NET.format(name=name, activation=activation, seed=seed, options=options)
        return self.cases("from collections import OrderedDict\n" + text, f"goldens/{name}.py")

    def gm(self, *arguments):
        """Run gm in this process, which saves importing torch each time."""
        with self.entered(), mock.patch("typer.testing._get_command", lambda _: command_line()):
            done = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        return Done(done.exit_code, done.stdout, done.stderr)

    def record(self, *arguments, decision=()):
        """Regenerate, also where DVC is not installed and candidates therefore stay pending."""
        done = self.gm("regenerate", *arguments, *decision, "--json").expect(0)
        return self.gm("accept", *decision, "--json").expect(0) if self.pending() else done

    def run(self, *command, **variables):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=self.root,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return Done(done.returncode, done.stdout, done.stderr)

    def gm_process(self, *arguments, **variables):
        return self.run(sys.executable, "-m", "gm", *arguments, **variables)

    def pytest(self, *arguments, **variables):
        unordered = [] if "randomly" in " ".join(map(str, arguments)) else ["-p", "no:randomly"]
        return self.run(sys.executable, "-m", "pytest", *unordered, *arguments, **variables)

    def dvc(self, *arguments):
        return self.run(sys.executable, "-m", "dvc", *arguments)

    def git(self, *arguments):
        return self.run("git", *arguments).expect(0).out

    def commit(self, message):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)

    def is_clean(self):
        return self.git("status", "--porcelain") == ""

    def clone(self, name="clone"):
        self.git("clone", "--quiet", ".", str(self.root.parent / name))
        return Sandbox(self.root.parent / name)

    def pending(self):
        return sorted((self.root / "goldens/.pending").glob("*.safetensors"))

    @contextlib.contextmanager
    def entered(self):
        before = Path.cwd()
        os.chdir(self.root)
        try:
            yield
        finally:
            os.chdir(before)


@contextlib.contextmanager
def another_torch(version):
    """Let `Sandbox.gm` probe another torch version: a second environment, for tests of gm's bookkeeping."""
    from gm.environment import detect

    real = detect.Key
    with mock.patch.object(detect, "Key", lambda **parts: msgspec.structs.replace(real(**parts), torch=version)):
        yield
