# The C++ libraries of a bundle, from the sources in ASSAY_LIBRARIES. `qualify` names this file in
# CMAKE_PROJECT_assay_INCLUDE. Their own CMake files are not used: CMake 4 refuses some as too old.
find_package(Threads REQUIRED)

# Makes `target`, and lets find_package(package) succeed without looking at the system.
function(assay_bundled package target)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "INCLUDE;SOURCES;DEFINE;PRIVATE;LINK")
  string(TOLOWER "${package}" package)
  file(WRITE "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}-config.cmake" "")
  string(REPLACE "::" "_" name "bundled_${target}")
  if(arg_SOURCES)
    list(TRANSFORM arg_SOURCES PREPEND "${ASSAY_LIBRARIES}/")
    file(GLOB sources ${arg_SOURCES})
    add_library(${name} STATIC EXCLUDE_FROM_ALL ${sources})
    set_target_properties(${name} PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
    target_compile_definitions(${name} PRIVATE ${arg_PRIVATE})
    set(scope PUBLIC)
  else()
    add_library(${name} INTERFACE)
    set(scope INTERFACE)
  endif()
  list(TRANSFORM arg_INCLUDE PREPEND "${ASSAY_LIBRARIES}/")
  target_include_directories(${name} SYSTEM ${scope} ${arg_INCLUDE})
  target_compile_definitions(${name} ${scope} ${arg_DEFINE})
  target_link_libraries(${name} ${scope} ${arg_LINK})
  add_library(${target} ALIAS ${name})
endfunction()

assay_bundled(Boost Boost::headers INCLUDE boost)
assay_bundled(CLI11 CLI11::CLI11 INCLUDE cli11/include)
assay_bundled(fmt fmt::fmt-header-only INCLUDE fmtlib/include DEFINE FMT_HEADER_ONLY=1)
assay_bundled(nlohmann_json nlohmann_json::nlohmann_json INCLUDE nlohmann-json3/include)
assay_bundled(hwy hwy::hwy INCLUDE highway SOURCES highway/hwy/*.cc DEFINE HWY_STATIC_DEFINE)
assay_bundled(pugixml pugixml::pugixml INCLUDE pugixml/src SOURCES pugixml/src/*.cpp)
assay_bundled(benchmark benchmark::benchmark INCLUDE benchmark/include SOURCES benchmark/src/*.cc
              DEFINE BENCHMARK_STATIC_DEFINE PRIVATE HAVE_STD_REGEX LINK Threads::Threads)

foreach(part IN ITEMS test mock)
  set(folder googletest/google${part})
  assay_bundled(GTest GTest::g${part} INCLUDE ${folder}/include ${folder}
                SOURCES ${folder}/src/g${part}-all.cc LINK Threads::Threads)
  assay_bundled(GTest GTest::g${part}_main SOURCES ${folder}/src/g${part}_main.cc
                LINK GTest::g${part})
endforeach()
target_link_libraries(bundled_GTest_gmock PUBLIC GTest::gtest)
