# The wheel: site-packages as build/site has it, with the headers and the CMake package added.
include(CMakePackageConfigHelpers)

set_target_properties(assay_core PROPERTIES EXPORT_NAME core INSTALL_RPATH "$ORIGIN/../../torch/lib")
set_target_properties(assay_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
install(TARGETS assay_core EXPORT assay DESTINATION torch_assay/lib
        INCLUDES DESTINATION torch_assay/include)
install(TARGETS assay_python DESTINATION torch_assay)
# The launcher also says when the harness is missing.
install(DIRECTORY impl/python/torch_assay bench/assay_launcher DESTINATION . PATTERN __pycache__ EXCLUDE)
install(FILES "${ASSAY_PACKAGE}/torch_version.txt" DESTINATION torch_assay)
install(FILES examples/ppo.py examples/grpo.py DESTINATION torch_assay/examples)

file(GLOB licences LIST_DIRECTORIES false RELATIVE "${ASSAY_SOURCES}" "${ASSAY_SOURCES}/*/LICENSE*")
foreach(licence IN LISTS licences)
  cmake_path(GET licence PARENT_PATH library)
  install(FILES "${ASSAY_SOURCES}/${licence}" DESTINATION "torch_assay/licences/${library}")
endforeach()

if(ASSAY_HARNESS)
  set_target_properties(assay_worker PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
  install(TARGETS assay assay_preload assay_worker DESTINATION torch_assay/bin)
  install(DIRECTORY bench/assay_catalog bench/worker/assay_worker reference/assay_reference
                    scripts/assay_nightly
          DESTINATION . PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY bench/records/ DESTINATION assay_records PATTERN __pycache__ EXCLUDE)
  install(FILES bench/supervise/assay_builds.py DESTINATION .)
  install(DIRECTORY golden DESTINATION torch_assay)
  install(FILES examples/entropy.py examples/entropy_triton.py examples/entropy.cu
          DESTINATION torch_assay/examples)
  install(DIRECTORY examples/own_operator DESTINATION torch_assay/examples PATTERN __pycache__ EXCLUDE)
  install(FILES reports/report.schema.json reports/policy.schema.json reports/verdict.schema.json
                reports/default.policy.json reports/release.policy.json
          DESTINATION torch_assay)
endif()

foreach(header IN ITEMS collective/collective.h grads/grads.h loading/read.h loading/safetensors.h
                        loading/safetensors_header.h loading/shard.h logits/logits.h logits/sharded.h
                        lora/lora.h operator/choice.h sampling/sampling.h stats/stats.h
                        training/training.h)
  cmake_path(GET header PARENT_PATH family)
  install(FILES "impl/${header}" DESTINATION "torch_assay/include/assay/${family}")
endforeach()

set(cmake_folder torch_assay/lib/cmake/assay)
install(EXPORT assay NAMESPACE assay:: FILE assayTargets.cmake DESTINATION ${cmake_folder})
configure_file(cmake/assayConfig.cmake.in assayConfig.cmake @ONLY)
write_basic_package_version_file(assayConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/TorchTarget.cmake "${PROJECT_BINARY_DIR}/assayConfig.cmake"
              "${PROJECT_BINARY_DIR}/assayConfigVersion.cmake" DESTINATION ${cmake_folder})
