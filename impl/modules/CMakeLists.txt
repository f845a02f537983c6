target_sources(assay_python PRIVATE attributes.cpp bindings.cpp forward_redirection.cpp modes.cpp
                                    sharing.cpp summaries.cpp)
