target_sources(assay_core PRIVATE training.cpp)
target_sources(assay_python PRIVATE accelerator.cpp bindings.cpp process.cpp profiling.cpp
                                    trainer.cpp values.cpp)
