"""A Python that imports the heavy libraries once, and then forks for each stand-in that connects."""

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import traceback
import types
from dataclasses import dataclass
from pathlib import Path

import launch

MODULES = {
    "torch": "torch numpy.random safetensors.torch filelock msgspec yaml typer typer._adapters rich.console jinja2",
    "dvc": "dvc.cli.parser dvc.repo.fetch dvc.repo.push dvc.scm scmrepo.git.backend.dulwich pygit2 dvc_s3 s3fs",
}
MODULES["dynamo"] = MODULES["torch"] + " torch._dynamo psutil"
MOST_DESCRIPTORS = 64  # that a command inherits
# Starts of the names of variables that Python or a preloaded library reads as it loads.
READ_AT_START = (
    *("PYTHON", "LANG", "LC_", "TZ", "TMPDIR", "HOME", "LD_", "DYLD_", "MALLOC_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "ONEDNN_", "DNNL_", "MKL_", "OMP_", "KMP_", "GOMP_", "OPENBLAS_", "NPY_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_", "HIP_", "HF_", "PYTEST_DISABLE_"),
)
# The second says only how idle threads wait, and the third is read once a GPU is used.
HONOURED = ("PYTHONPATH", "OMP_WAIT_POLICY", "CUBLAS_WORKSPACE_CONFIG")


@dataclass
class Command:
    words: tuple[str, ...]
    folder: str
    environment: dict[str, str]
    umask: int
    descriptors: list[int]

    @property
    def arguments(self):
        return launch.without_options(list(self.words[1:]))

    @property
    def options(self):
        return self.words[1 : -len(self.arguments)]

    @property
    def search_path(self):
        """What Python puts before its own folders."""
        script = Path(self.folder, self.arguments[0])
        own = str(script.resolve().parent) if script.is_file() else self.arguments[0]
        first = {"-m": self.folder, "-c": ""}.get(self.arguments[0], own)
        return [first, *python_path(self.environment, self.folder)]


class Server:
    def __init__(self, preload):
        gc.disable()
        self.settings, self.defaults = start_settings(os.environ), launch.PRELOADS[preload]
        self.own_path = sys.path[1 + len(python_path(os.environ, Path.cwd())) :]
        environment = dict(os.environ)
        for name in MODULES[preload].split():
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        if preload == "torch":
            load_pytest_plugins()
        if preload != "dvc":
            compile_gm()
        self.set_by_imports = dict(os.environ.items() - environment.items())
        self.loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"} | {"sitecustomize"}
        assert "gm" not in self.loaded
        self.is_safe = not forks_inherit_cuda()
        gc.freeze()  # a collection in a fork would copy every page
        gc.set_threshold(launch.OBJECTS_PER_COLLECTION)
        gc.enable()

    def attend(self, connection):
        """Run a stand-in's command in a fork. It gets the fork's id and then its exit code, or 0 for a refusal."""
        _, streams, _, _ = socket.recv_fds(connection, 1, MOST_DESCRIPTORS)
        with connection.makefile("rb") as request:
            command = Command(*marshal.load(request))
        if not self.can_run(command):
            connection.sendall(b"0\n")
            return
        fork = os.fork()
        if not fork:
            os.setsid()
            connection.sendall(b"%d\n" % os.getpid())
            connection.close()
            self.become(command, streams)
            finish(run(command.arguments))
        for stream in streams:
            os.close(stream)
        threading.Thread(target=end_with_stand_in, args=(connection, fork), daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % code)

    def can_run(self, command):
        folders = [folder or command.folder for folder in self.path_of(command)]
        added = [folder for folder in folders if folder not in self.own_path]
        hides_a_module = any(
            origin(module.name, folders) != origin(module.name, self.own_path)
            for module in pkgutil.iter_modules(added)
            if module.name in self.loaded
        )
        settings = start_settings(self.defaults | command.environment)
        return self.is_safe and not hides_a_module and settings == self.settings

    def path_of(self, command):
        first, *named = command.search_path
        return [first, *dict.fromkeys([*named, *self.own_path])]

    def become(self, command, streams):
        os.chdir(command.folder)
        os.umask(command.umask)
        os.environ.clear()
        os.environ.update(self.set_by_imports | command.environment)
        renumber(streams, command.descriptors)
        open_streams(unbuffered="-u" in command.options or bool(os.environ.get("PYTHONUNBUFFERED")))
        sys.path[:] = self.path_of(command)
        sys.dont_write_bytecode |= "-B" in command.options
        importlib.invalidate_caches()
        if "faulthandler" in command.options:
            faulthandler.enable()
        if "torch" in sys.modules:  # `random` reseeds itself in a fork
            sys.modules["torch"].default_generator.seed()
            sys.modules["numpy"].random.seed()
        subprocess.Popen.__init__ = launch.start_as_fork


def python_path(environment, folder):
    named = environment.get("PYTHONPATH")
    return list(dict.fromkeys(os.path.normpath(Path(folder, p)) for p in named.split(os.pathsep))) if named else []


def origin(module, folders):
    spec = importlib.machinery.PathFinder.find_spec(module, folders)
    return spec and spec.origin


def start_settings(environment):
    return {name: environment[name] for name in environment if name.startswith(READ_AT_START) and name not in HONOURED}


def load_pytest_plugins():
    """By a run of pytest, which would warn of a plugin that was imported without its assertions rewritten."""
    import pytest

    pytest.main(["--collect-only", "-c", os.devnull, "--rootdir=.", "-pno:gm", "-pno:randomly", "-pno:cacheprovider"])


def compile_gm():
    """Keep gm's code by its source, since each lane runs a new copy of gm that has no bytecode.

    pytest would also rewrite the assertions in all of gm, and in each other package that has a plugin.
    """
    from _pytest.assertion import rewrite

    loader = importlib.machinery.SourceFileLoader
    files = Path(importlib.util.find_spec("gm").origin).parent.rglob("*.py")
    known = {(source := file.read_bytes()): compile(source, file, "exec", dont_inherit=True) for file in files}
    compile_anew, rewrite_anew = loader.source_to_code, rewrite._rewrite_test

    def rewritten(path, config):
        code = known.get(source := path.read_bytes())
        if not code and path.is_relative_to(sysconfig.get_path("purelib")):
            code = loader(path.stem, str(path)).get_code(path.stem)
        return (importlib.util.source_hash(source), moved(code, str(path))) if code else rewrite_anew(path, config)

    def source_to_code(self, source, path, *more, **options):
        return moved(known[source], path) if source in known else compile_anew(self, source, path, *more, **options)

    loader.source_to_code, rewrite._rewrite_test = source_to_code, rewritten


def moved(code, path):
    constants = tuple(moved(value, path) if isinstance(value, types.CodeType) else value for value in code.co_consts)
    return code.replace(co_filename=path, co_consts=constants)


def forks_inherit_cuda():
    """No fork can use CUDA once an import has so much as counted the GPUs."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if not (fork := os.fork()):
        os._exit(torch.cuda._is_in_bad_fork())
    return os.waitpid(fork, 0)[1] != 0 and torch.cuda.is_available()


def renumber(streams, numbers):
    """By way of higher numbers, since one may have the number that another is to get."""
    copies = [fcntl.fcntl(stream, fcntl.F_DUPFD, max(numbers) + 1) for stream in streams]
    for stream in streams:
        os.close(stream)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def open_streams(*, unbuffered):
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, is_raw = getattr(sys, f"__{name}__"), unbuffered and number > 0
        binary = os.fdopen(number, "wb" if number else "rb", buffering=0 if is_raw else -1, closefd=False)
        by_line = not is_raw and (name == "stderr" or binary.isatty())
        text = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", line_buffering=by_line, write_through=is_raw)
        text.mode = old.mode
        for attribute in (name, f"__{name}__"):
            setattr(sys, attribute, text)


def run(arguments):
    """The exit code that Python would give."""
    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = ["-m", *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-c", code, *rest]:
                sys.argv = ["-c", *rest]
                main = sys.modules["__main__"] = types.ModuleType("__main__")
                exec(code, vars(main))
            case [script, *_] if Path(script).is_file():
                sys.argv = arguments
                main = sys.modules["__main__"] = types.ModuleType("__main__")
                main.__file__ = str(Path(script).absolute())
                exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))
            case _:
                sys.argv = arguments
                del sys.path[0]  # `run_path` puts the folder there
                runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) % 256
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exc()
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def finish(code):
    """End as Python does, but for taking the modules apart, which costs more than most commands."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def end_with_stand_in(connection, fork):
    with contextlib.suppress(OSError):
        connection.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(fork, signal.SIGKILL)


def main(preload, descriptor):
    listener, server = socket.socket(fileno=int(descriptor)), None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if server is None:  # not before it is needed, as many runs start no process
            server = Server(preload)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                server.attend(connection)
                os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
