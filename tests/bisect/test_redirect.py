"""Every kind of editable install must lead to the commit's code. These Pythons import no torch."""

import subprocess
import venv

import pytest
from sandbox import Sandbox

from gm.bisect.tree import import_variables

# What setuptools writes for a layout that a plain path cannot express.
FINDER = """
import sys, importlib.util

class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "shop":
            return importlib.util.spec_from_file_location(name, {init!r})

sys.meta_path.append(Finder)
"""
PROGRAM = """
import shop.old, library, sitecustomize
try:
    import shop.new
except ModuleNotFoundError:
    print(shop.WHO, shop.old.WHO, library.WHO)
"""


@pytest.mark.parametrize("kind", ["path", "finder", "links"])
def test_an_editable_install_imports_the_commit(tmp_path, kind):
    checkout, tree = Sandbox(tmp_path / "checkout"), Sandbox(tmp_path / "scratch/commit")
    for box, module in ((checkout, "new"), (tree, "old")):
        for name in ("__init__", module):
            box.write(f"lib/shop/{name}.py", f"WHO = {box.root.name!r}")
    venv.create(checkout.root / ".venv", symlinks=True)
    packages = Sandbox(next(checkout.root.glob(".venv/lib/*/site-packages")))
    packages.write("library.py", "WHO = 'installed'")
    packages.write("sitecustomize.py", "print('customised')")
    if kind == "path":
        packages.write("shop.pth", str(checkout.root / "lib"))
    elif kind == "finder":
        packages.write("shop_finder.py", FINDER.format(init=str(checkout.root / "lib/shop/__init__.py")))
        packages.write("shop.pth", "import shop_finder")
    else:
        (packages.root / "shop").mkdir()
        for file in checkout.root.glob("lib/shop/*.py"):
            (packages.root / "shop" / file.name).symlink_to(file)
    variables = import_variables(checkout.root, tree.root, tree.root, "")
    printed = subprocess.check_output([checkout.root / ".venv/bin/python", "-c", PROGRAM], cwd=tree.root, env=variables)
    assert printed.split() == [b"customised", b"commit", b"commit", b"installed"]
