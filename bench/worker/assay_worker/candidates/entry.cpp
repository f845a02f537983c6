// Compiled after a user's source file, to register its ASSAY_FUNCTION as an operator. That needs no
// Python headers, which would double the time to compile.
#ifdef ASSAY_FUNCTION

#include <torch/library.h>

#include <type_traits>
#include <utility>

namespace assay_entry {

// An operator's numbers are int64_t and double, and kernels are often written with narrower ones.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, int>, int64_t,
                                std::conditional_t<std::is_same_v<T, float>, double, T>>;

template <auto function, typename Result, typename... Parameters>
auto widened(Result (*)(Parameters...)) {
  return [](Wide<std::decay_t<Parameters>>... arguments) -> Wide<Result> {
    return function(arguments...);
  };
}

}  // namespace assay_entry

TORCH_LIBRARY(assay_candidate, library) {
  library.def("function", assay_entry::widened<&ASSAY_FUNCTION>(&ASSAY_FUNCTION));
}

#endif
