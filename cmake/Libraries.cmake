# The libraries that are compiled from pinned sources and linked statically, so that a build needs
# none of them installed, and a wheel carries them. Each is downloaded once into the user's cache.
# ASSAY_LIBRARIES, as a variable or in the environment, names a bundle's libraries/ to use instead.
# Their own CMake files are not used: CMake 4 refuses some as too old.
find_package(Threads REQUIRED)
if(NOT ASSAY_LIBRARIES)
  set(ASSAY_LIBRARIES "$ENV{ASSAY_LIBRARIES}")
endif()
set(ASSAY_SOURCES "${ASSAY_LIBRARIES}")
if(NOT ASSAY_LIBRARIES)
  set(ASSAY_SOURCES "${PROJECT_BINARY_DIR}/libraries")
endif()

# Unpacks the files that match the further arguments. Debian keeps its makers' own archive.
function(assay_fetch name version sha256 makers)
  set(folder "${ASSAY_SOURCES}/${name}")
  if(ASSAY_LIBRARIES OR EXISTS "${folder}/${sha256}")
    return()
  endif()
  set(cache "$ENV{XDG_CACHE_HOME}")
  if(NOT cache)
    set(cache "$ENV{HOME}/.cache")
  endif()
  set(archive "${cache}/assay/sources/${sha256}.tar.gz")
  string(SUBSTRING "${name}" 0 1 letter)
  set(pool "debian/pool/main/${letter}/${name}/${name}_${version}.orig.tar.gz")
  set(scratch "${folder}.new")
  set(causes "")
  foreach(url IN ITEMS "https://deb.debian.org/${pool}" "https://github.com/${makers}.tar.gz"
                       "https://archive.debian.org/${pool}")
    if(EXISTS "${archive}")
      break()
    endif()
    string(RANDOM suffix)
    file(DOWNLOAD "${url}" "${archive}.${suffix}" STATUS status INACTIVITY_TIMEOUT 60 TLS_VERIFY ON)
    file(SHA256 "${archive}.${suffix}" found)
    if(found STREQUAL sha256)
      file(RENAME "${archive}.${suffix}" "${archive}")
    endif()
    file(REMOVE "${archive}.${suffix}")
    string(APPEND causes "\n  ${url}: ${status}, with SHA-256 ${found}")
  endforeach()
  if(NOT EXISTS "${archive}")
    message(FATAL_ERROR "Cannot download ${name} ${version}:${causes}\n"
                        "With no network, set ASSAY_LIBRARIES: see docs/setup.md.")
  endif()
  file(REMOVE_RECURSE "${folder}" "${scratch}")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${scratch}" PATTERNS "*/LICENSE*" ${ARGN})
  file(GLOB unpacked "${scratch}/*")
  file(TOUCH "${unpacked}/${sha256}")
  file(RENAME "${unpacked}" "${folder}")
  file(REMOVE_RECURSE "${scratch}")
endfunction()

# Makes `target` from files in ASSAY_SOURCES.
function(assay_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDE;SOURCES;DEFINE;PRIVATE;LINK")
  string(REPLACE "::" "_" name "bundled_${target}")
  if(arg_SOURCES)
    list(TRANSFORM arg_SOURCES PREPEND "${ASSAY_SOURCES}/")
    file(GLOB sources ${arg_SOURCES})
    list(FILTER sources EXCLUDE REGEX "benchmark_main\\.cc$")
    add_library(${name} STATIC EXCLUDE_FROM_ALL ${sources})
    set_target_properties(${name} PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON
                                             CXX_VISIBILITY_PRESET hidden)
    target_compile_definitions(${name} PRIVATE ${arg_PRIVATE})
    target_compile_options(${name} PRIVATE -O1 -w)
    set(scope PUBLIC)
  else()
    add_library(${name} INTERFACE)
    set(scope INTERFACE)
  endif()
  list(TRANSFORM arg_INCLUDE PREPEND "${ASSAY_SOURCES}/")
  target_include_directories(${name} SYSTEM ${scope} ${arg_INCLUDE})
  target_compile_definitions(${name} ${scope} ${arg_DEFINE})
  target_link_libraries(${name} ${scope} ${arg_LINK})
  add_library(${target} ALIAS ${name})
endfunction()

assay_fetch(highway 1.0.3 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e
            google/highway/archive/1.0.3 "*/hwy/*")
# Processors without AVX2 get the portable code.
assay_library(hwy::hwy INCLUDE highway
              SOURCES highway/hwy/aligned_allocator.cc highway/hwy/per_target.cc highway/hwy/targets.cc
              DEFINE HWY_STATIC_DEFINE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

assay_fetch(nlohmann-json3 3.11.2 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273
            nlohmann/json/archive/v3.11.2 "*/include/nlohmann/*")
assay_library(nlohmann_json::nlohmann_json INCLUDE nlohmann-json3/include)

if(ASSAY_HARNESS)
  assay_fetch(pugixml 1.13 5c5ad5d7caeb791420408042a7d88c2c6180781bf218feca259fd9d840a888e1
              zeux/pugixml/archive/v1.13 "*/src/*")
  assay_library(pugixml::pugixml INCLUDE pugixml/src SOURCES pugixml/src/*.cpp)

  assay_fetch(benchmark 1.7.1 6430e4092653380d9dc4ccb45a1e2dc9259d581f4866dc0759713126056bc1d7
              google/benchmark/archive/v1.7.1 "*/include/*" "*/src/*")
  assay_library(benchmark::benchmark INCLUDE benchmark/include SOURCES benchmark/src/*.cc
                DEFINE BENCHMARK_STATIC_DEFINE PRIVATE HAVE_POSIX_REGEX LINK Threads::Threads)
  set_target_properties(bundled_benchmark_benchmark PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

if(ASSAY_LIBRARIES)
  include("${CMAKE_CURRENT_LIST_DIR}/Bundled.cmake")
endif()
