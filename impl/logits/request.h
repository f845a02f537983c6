#pragma once

#include "assay/logits/logits.h"
#include "assay/logits/softmax_stats.h"

// The checks of arguments that the public functions share. `name` starts each error.
namespace assay::logits {

Request request_for(const char* name, const at::Tensor& logits,
                    std::optional<at::ScalarType> dtype);

// Its logits are only the rows that have a label.
Request request_for(const char* name, const at::Tensor& logits, const at::Tensor& labels,
                    std::optional<int64_t> ignore_index, std::optional<at::ScalarType> dtype);

// For a request that needs exactly one label a row.
void add_labels(const char* name, Request& request, const at::Tensor& labels,
                std::optional<int64_t> ignore_index);

// Sets the scale, the scales and the gain. The request has its logits.
void add_options(const char* name, Request& request, double temperature,
                 const LogitOptions& options);

}  // namespace assay::logits
