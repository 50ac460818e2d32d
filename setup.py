"""Builds the CPU kernels once per instruction set. A failed build leaves its reason behind."""

import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

PACKAGE = Path("engine/backends/cpu")
SOURCES = PACKAGE / "csrc"
# The compiler may not fuse or reorder arithmetic: every tile shape must round alike.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildKernels(build_ext):
    failure = ""

    def run(self) -> None:
        super().run()
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        note = library.with_name("build_error.txt")
        note.unlink(missing_ok=True)
        if self.failure:
            library.unlink(missing_ok=True)  # It would be from older sources.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.failure, encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        try:
            ext.extra_objects = self._compile_kernels("portable", [])
            if platform.machine().lower() in ("x86_64", "amd64"):
                self._add_x86_kernels(ext)
            super().build_extension(ext)
        except (BaseError, CCompilerError) as error:
            self.failure = self._short_reason(error)
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
            self.warn(f"the CPU kernels were not built: {error}")

    def _add_x86_kernels(self, ext: Extension) -> None:
        sets = dict(X86_SETS)
        if self._assembles("{vex} vpdpbusd %ymm2, %ymm1, %ymm0"):  # binutils 2.35 does not.
            ext.define_macros.append(("KVBATON_HAS_AVX2_VNNI", "1"))
            sets["avx2"] = [*AVX2, "-DKVBATON_HAS_AVX2_VNNI"]
        with ThreadPoolExecutor() as pool:
            jobs = {name: pool.submit(self._compile_kernels, name, sets[name]) for name in sets}
        for name, job in jobs.items():
            try:
                ext.extra_objects += job.result()
            except CCompilerError:
                self.warn(f"this compiler cannot build the {name} kernels")
            else:
                ext.define_macros.append((f"KVBATON_HAS_{name.upper()}", "1"))

    def _assembles(self, instruction: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(f'asm("{instruction}");\n', encoding="utf-8")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except CCompilerError:
                return False
        return True

    def _compile_kernels(self, name: str, flags: list[str]) -> list[str]:
        return self.compiler.compile(
            [str(SOURCES / "kernels.cpp")],
            output_dir=str(Path(self.build_temp, name)),
            macros=[("KVBATON_TABLE", f"kernels_{name}")],
            extra_postargs=FLAGS + flags,
        )

    @staticmethod
    def _short_reason(error: Exception) -> str:
        reason = " ".join(str(error).split())
        return reason if len(reason) <= 200 else f"{reason[:60]} ... {reason[-130:]}"


setup(
    ext_modules=[
        Extension(
            "engine.backends.cpu._kernels",
            sources=[str(SOURCES / "module.cpp")],
            depends=sorted(str(path) for path in SOURCES.iterdir()),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=[*FLAGS, "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
