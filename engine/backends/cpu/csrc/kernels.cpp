// One instruction set's kernel table. The build compiles this file once for each set.
#include "attention.h"
#include "cache.h"
#include "elementwise.h"
#include "indexer.h"
#include "latent.h"
#include "linear.h"
#include "lora.h"
#include "penalize.h"
#include "quantized.h"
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

#define KVBATON_ENTRY(name, QuantizedFormat)                   \
  [](const Call& call, const Thread& thread) {                 \
    invoke(call.storage == kBfloat16  ? &name<Bfloat16>        \
           : call.storage == kFloat16 ? &name<Float16>         \
           : call.storage == kFloat32 ? &name<Float32>         \
                                      : &name<QuantizedFormat>, \
           call, thread);                                      \
  },
#define KVBATON_WEIGHT_ENTRY(name) KVBATON_ENTRY(name, Quantized)
#define KVBATON_OTHER_ENTRY(name) KVBATON_ENTRY(name, Float8)

// Constant-initialised: none of this set's code may run before the CPU has been asked.
constexpr KernelSet KVBATON_TABLE = {
    kPanel,
    {KVBATON_WEIGHT_KERNELS(KVBATON_WEIGHT_ENTRY) KVBATON_OTHER_KERNELS(KVBATON_OTHER_ENTRY)}};

}  // namespace kvbaton
