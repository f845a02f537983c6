target_sources(assay_kernels PRIVATE trainer_state.cpp)
target_sources(assay_core PRIVATE checkpoints.cpp training.cpp)
target_sources(assay_python PRIVATE accelerator.cpp bindings.cpp process.cpp profiling.cpp
                                    trainer.cpp values.cpp)
