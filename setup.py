"""Builds the extension with CMake and Ninja. The package's metadata is in pyproject.toml.

FASTDP_CUDA=1 requires the CUDA back end and FASTDP_CUDA=0 leaves it out; by default it is built if
nvcc is found. FASTDP_WERROR=1 turns warnings into errors.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SWITCHES = {"1": "ON", "on": "ON", "0": "OFF", "off": "OFF"}


def switch(variable: str, default: str) -> str:
    value = os.environ.get(variable, "")
    if value and value.lower() not in SWITCHES:
        sys.exit(f"{variable} is {value!r}. Set it to 1 or 0, or leave it unset.")
    return f"-D{variable}={SWITCHES.get(value.lower(), default)}"


def program(name: str) -> str:
    # A virtual environment's programs are not on PATH unless it was activated.
    folders = [os.environ.get("PATH", ""), sysconfig.get_path("scripts")]
    if sys.prefix != sys.base_prefix:
        folders.reverse()
    return shutil.which(name, path=os.pathsep.join(folders)) or sys.exit(
        f"{name} was not found. Run: pip install {name}"
    )


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve()
        cmake = program("cmake")
        configure = [
            *(cmake, "-S", Path(__file__).resolve().parent, "-B", self.build_temp, "-GNinja"),
            f"-DCMAKE_MAKE_PROGRAM={program('ninja')}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            "-DFASTDP_BENCHMARKS=OFF",
            switch("FASTDP_CUDA", "AUTO"),
            switch("FASTDP_WERROR", "OFF"),
        ]
        subprocess.run(configure, check=True)
        subprocess.run([cmake, "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("fastdp._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
