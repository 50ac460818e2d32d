// The Python module: which instruction sets this CPU runs, and running calls without the GIL.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "team.h"

#if defined(KVBATON_HAS_AVX2)
#include <cpuid.h>
#endif

namespace kvbaton {
namespace {

struct InstructionSet {
  const char* name;
  const KernelSet* kernels;
};

// The fastest instruction set comes first. One with VNNI shares its table with the one without.
std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> sets{{"portable", &kernels_portable}};
#if defined(KVBATON_HAS_AVX2)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.insert(sets.begin(), {"avx2", &kernels_avx2});
#if defined(KVBATON_HAS_AVX2_VNNI)
  const bool has_leaf = __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1;
  if (has_leaf && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1))  // This is AVX-VNNI.
    sets.insert(sets.begin(), {"avx2_vnni", &kernels_avx2});
#endif
#if defined(KVBATON_HAS_AVX512)
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")))
    return sets;
  sets.insert(sets.begin(), {"avx512", &kernels_avx512});
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.insert(sets.begin(), {"avx512_vnni", &kernels_avx512});
#if defined(KVBATON_HAS_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16"))
    sets.insert(sets.begin(), {"avx512_bf16", &kernels_avx512_bf16});
#endif
#endif
#endif
  return sets;
}

PyObject* to_tuple(const std::vector<const char*>& names) {
  PyObject* tuple = PyTuple_New(names.size());
  for (size_t i = 0; tuple && i < names.size(); ++i)
    if (PyObject* name = PyUnicode_FromString(names[i])) PyTuple_SetItem(tuple, i, name);
    else Py_CLEAR(tuple);
  return tuple;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  std::vector<const char*> names;
  for (const InstructionSet& set : usable_sets()) names.push_back(set.name);
  return to_tuple(names);
}

PyObject* kernel_names(PyObject*, PyObject*) {
#define KVBATON_NAME(name) #name,
  return to_tuple({KVBATON_KERNELS(KVBATON_NAME)});
}

constexpr const char* kTeam = "kvbaton.Team";

PyObject* make_team(PyObject*, PyObject* args) {
  const char* name;
  int threads;
  if (!PyArg_ParseTuple(args, "si", &name, &threads)) return nullptr;
  if (threads < 1) return PyErr_Format(PyExc_ValueError, "a team needs at least one thread");
  for (const InstructionSet& set : usable_sets())
    if (std::strcmp(set.name, name) == 0)
      return PyCapsule_New(new Team(*set.kernels, threads), kTeam, [](PyObject* capsule) {
        delete static_cast<Team*>(PyCapsule_GetPointer(capsule, kTeam));
      });
  return PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernels", name);
}

PyObject* panel_columns(PyObject*, PyObject* capsule) {
  auto* team = static_cast<Team*>(PyCapsule_GetPointer(capsule, kTeam));
  return team ? PyLong_FromLongLong(team->set().panel_columns) : nullptr;
}

// Appends a tuple of cores, each a tuple of CPUs. Returns false if it has set an error.
bool read_cores(PyObject* sequence, bool is_own, std::vector<CoreClaims::Core>& cores) {
  for (Py_ssize_t i = 0; i < PyTuple_Size(sequence); ++i) {
    PyObject* core = PyTuple_GetItem(sequence, i);
    Cpus cpus;
    for (Py_ssize_t j = 0; j < PyTuple_Size(core); ++j) {
      const long cpu = PyLong_AsLong(PyTuple_GetItem(core, j));
      if (cpu >= 0 && cpu < CoreTable::kMostCpus) cpus.push_back(cpu);
    }
    if (PyErr_Occurred()) return false;
    if (!cpus.empty()) cores.push_back({cpus, is_own});
  }
  return !PyErr_Occurred();
}

PyObject* share_cores(PyObject*, PyObject* args) {
  PyObject *capsule, *own, *others;
  const char* path;
  if (!PyArg_ParseTuple(args, "OsOO", &capsule, &path, &own, &others)) return nullptr;
  auto* team = static_cast<Team*>(PyCapsule_GetPointer(capsule, kTeam));
  std::vector<CoreClaims::Core> cores;
  if (!team || !read_cores(own, true, cores)) return nullptr;
  std::unique_ptr<CoreClaims> claims;
  if (!cores.empty()) {
    if (!read_cores(others, false, cores)) return nullptr;
    claims = std::make_unique<CoreClaims>(path, std::move(cores));
    if (!claims->is_open()) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
  }
  team->share_cores(std::move(claims));
  Py_RETURN_NONE;
}

PyObject* borrowed_s(PyObject*, PyObject* capsule) {
  auto* team = static_cast<Team*>(PyCapsule_GetPointer(capsule, kTeam));
  return team ? PyFloat_FromDouble(team->borrowed_s()) : nullptr;
}

PyObject* run(PyObject*, PyObject* args) {
  PyObject* capsule;
  const char* program;
  Py_ssize_t size;
  long long live_rows = INT64_MAX;
  if (!PyArg_ParseTuple(args, "Oy#|L", &capsule, &program, &size, &live_rows)) return nullptr;
  auto* team = static_cast<Team*>(PyCapsule_GetPointer(capsule, kTeam));
  if (!team) return nullptr;
  if (size % sizeof(Call)) return PyErr_Format(PyExc_ValueError, "the program ends inside a call");
  Py_BEGIN_ALLOW_THREADS
  team->run(program, size / sizeof(Call), live_rows);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"kernel_names", kernel_names, METH_NOARGS, nullptr},
    {"make_team", make_team, METH_VARARGS, nullptr},
    {"panel_columns", panel_columns, METH_O, nullptr},
    {"share_cores", share_cores, METH_VARARGS, nullptr},
    {"borrowed_s", borrowed_s, METH_O, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods};

}  // namespace
}  // namespace kvbaton

PyMODINIT_FUNC PyInit__kernels() {
  PyObject* module = PyModule_Create(&kvbaton::definition);
  if (module && PyModule_AddIntConstant(module, "CALL_WORDS", kvbaton::kCallWords)) Py_CLEAR(module);
  return module;
}
