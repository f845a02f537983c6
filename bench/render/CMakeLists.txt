# Joins files of page/ into `variable`. `variable`_HASH lets the page's Content-Security-Policy
# allow that very text and no other.
function(assay_read_page variable)
  set(text "")
  foreach(name IN LISTS ARGN)
    file(READ "page/${name}" part)
    string(APPEND text "${part}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "page/${name}")
  endforeach()
  string(REPLACE "\r" "" text "${text}") # A browser hashes the text without them.
  string(SHA256 hex "${text}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import base64; print(base64.b64encode(bytes.fromhex('${hex}')).decode(), end='')"
    OUTPUT_VARIABLE base64 COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${text}" PARENT_SCOPE)
  set(${variable}_HASH "sha256-${base64}" PARENT_SCOPE)
endfunction()

# Made when configuring, so that clang-tidy finds it before anything is built.
assay_read_page(STYLE page.css tables.css)
assay_read_page(SCRIPT text.js plots.js table.js columns.js sections.js)
assay_read_page(PAGE page.html)
string(CONFIGURE "${PAGE}" PAGE @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@PAGE@)page\"\n" @ONLY)
target_include_directories(assay_harness PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
