target_sources(assay_kernels PRIVATE gather.cpp safetensors_header.cpp shard.cpp widen.cpp)
target_link_libraries(assay_kernels PRIVATE nlohmann_json::nlohmann_json)
target_sources(assay_core PRIVATE read.cpp safetensors.cpp)
target_sources(assay_python PRIVATE bindings.cpp meta_states.cpp model_loader.cpp)
target_sources(assay_python PRIVATE checkpoint.cpp hub.cpp key_matcher.cpp conversion.cpp
                                    load_hooks.cpp load_plan.cpp)
target_sources(assay_python PRIVATE model_state.cpp dtypes.cpp stand_ins.cpp random_init.cpp
                                    adapters.cpp model_config.cpp weight_loader.cpp)
