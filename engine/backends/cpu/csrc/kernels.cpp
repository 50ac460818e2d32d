// One instruction set's kernel table. The build compiles this file once for each set.
#include "attention.h"
#include "cache.h"
#include "latent.h"
#include "linear.h"
#include "penalize.h"
#include "recurrent.h"
#include "route.h"
#include "rowwise.h"
#include "sample.h"
#include "stack.h"

namespace kvbaton {
namespace {

template <class Args>
void invoke(void (*kernel)(const Args&, const Thread&), const Call& call, const Thread& thread) {
  static_assert(sizeof(Args) <= sizeof call.words);
  kernel(load<Args>(call.words), thread);
}

}  // namespace

#define KVBATON_ENTRY(name)                                                      \
  [](const Call& call, const Thread& thread) {                                   \
    invoke(call.storage == kBfloat16  ? &name<Bfloat16>                          \
           : call.storage == kFloat16 ? &name<Float16>                           \
                                      : &name<Float32>,                          \
           call, thread);                                                        \
  },

// Constant-initialised: none of this set's code may run before the CPU has been asked.
constexpr KernelSet KVBATON_TABLE = {kPanel, {KVBATON_KERNELS(KVBATON_ENTRY)}};

}  // namespace kvbaton
