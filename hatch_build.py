"""Compiles the probe's C extension as the package is built. Where that fails, the package is built without it."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).parent / "src"
EXTENSION = Path("rankwatch/probe/native", "_native" + sysconfig.get_config_var("EXT_SUFFIX"))


def compile_extension(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    options = [
        "-O2",
        "-DNDEBUG",
        "-shared",
        "-fPIC",
        "-fno-plt",
        "-fvisibility=hidden",
        "-I",
        sysconfig.get_path("include"),
    ]
    sources = sorted((SOURCE / EXTENSION).parent.glob("*.c"))
    subprocess.run([*compiler, *options, *sources, "-o", target], check=True)


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._folder = TemporaryDirectory()
        if sysconfig.get_config_var("Py_GIL_DISABLED"):  # The extension relies on the GIL.
            return
        is_editable = version == "editable"
        target = SOURCE / EXTENSION if is_editable else Path(self._folder.name, EXTENSION.name)
        target.unlink(missing_ok=True)
        try:
            compile_extension(target)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"rankwatch is built without its C extension, which failed to compile: {error}")
            return
        if not is_editable:
            build_data["force_include"][str(target)] = str(EXTENSION)
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._folder.cleanup()
