"""Mooncake's CUDA builds on a host that has a driver and pip's CUDA runtime, but no toolkit."""

import subprocess
import sys
import sysconfig

from tests.support.clusters import ROOT

ASK = "from kvtransfer.transports.mooncake_setup import missing_reason; print(missing_reason())"
ENGINE = """
#include <Python.h>
int runtime(void);
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "engine"};
PyObject* PyInit_engine(void) { return runtime() ? NULL : PyModule_Create(&module); }
"""


def test_mooncake_loads_with_the_cuda_runtime_that_pip_installed(tmp_path):
    def build(source, path, *options):
        path.parent.mkdir(parents=True)
        command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *options]
        subprocess.run(command, input=source, text=True, check=True)

    def reason():
        code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {ASK}"
        return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)

    runtime = tmp_path / "nvidia/cu99/lib/libcudart.so.99"
    build("int runtime(void) { return 0; }", runtime, f"-Wl,-soname,{runtime.name}")
    build(ENGINE, tmp_path / "mooncake/engine.so", f"-I{sysconfig.get_path('include')}", runtime)
    (tmp_path / "mooncake/__init__.py").touch()
    assert reason() == "None\n"
    runtime.unlink()
    assert "`mooncake-cuda13` for 13" in reason()
