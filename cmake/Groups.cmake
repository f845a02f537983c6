# A file that includes Torch costs 10 s before its first line, and then instantiates the same templates
# as its neighbours. So the target's files whose paths match `pattern` are compiled as one, and their
# private names must differ.
function(assay_compile_together target name pattern)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  set(text "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}" OUTPUT_VARIABLE path)
    # Relative, so that clones share ccache's objects.
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    if(path MATCHES "^(impl|bench)/" AND path MATCHES "${pattern}")
      string(REGEX REPLACE "^impl/" "assay/" path "${path}")
      string(APPEND text "#include \"${path}\"\n")
      list(REMOVE_ITEM sources "${source}")
    endif()
  endforeach()
  set(group "${PROJECT_BINARY_DIR}/groups/${name}.cpp")
  file(CONFIGURE OUTPUT "${group}" CONTENT "${text}")
  set_property(TARGET ${target} PROPERTY SOURCES ${sources} "${group}")
endfunction()
