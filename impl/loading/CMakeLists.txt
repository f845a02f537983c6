target_sources(assay_kernels PRIVATE gather.cpp safetensors_header.cpp shard.cpp widen.cpp)
target_link_libraries(assay_kernels PRIVATE nlohmann_json::nlohmann_json)
target_sources(assay_core PRIVATE read.cpp safetensors.cpp)
target_sources(assay_python PRIVATE bindings.cpp meta_states.cpp model_loader.cpp)
target_sources(assay_python PRIVATE checkpoint.cpp key_matcher.cpp load_plan.cpp model_state.cpp
                                    random_init.cpp weight_loader.cpp)
