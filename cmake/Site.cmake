# build/site is laid out like an installed site-packages, so that the programs find the Python
# packages and the goldens in the same place either way.
set(ASSAY_SITE "${PROJECT_BINARY_DIR}/site")
set(ASSAY_PACKAGE "${ASSAY_SITE}/torch_assay")
file(MAKE_DIRECTORY "${ASSAY_PACKAGE}")

# Shows each source file or folder in `destination`, as a link, so an edit needs no build.
function(assay_link_into destination)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK "${source}" "${destination}/${name}" SYMBOLIC)
  endforeach()
endfunction()
