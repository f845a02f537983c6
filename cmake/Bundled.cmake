# With ASSAY_LIBRARIES, the libraries that otherwise come from the system are the bundle's too.

# Makes `target`, and lets find_package(package) succeed without looking at the system.
function(assay_bundled package target)
  string(TOLOWER "${package}" package)
  file(WRITE "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}-config.cmake" "")
  assay_library(${target} ${ARGN})
endfunction()

assay_bundled(Boost Boost::headers INCLUDE boost)
assay_bundled(CLI11 CLI11::CLI11 INCLUDE cli11/include)
assay_bundled(fmt fmt::fmt-header-only INCLUDE fmtlib/include DEFINE FMT_HEADER_ONLY=1)

foreach(part IN ITEMS test mock)
  set(folder googletest/google${part})
  assay_bundled(GTest GTest::g${part} INCLUDE ${folder}/include ${folder}
                SOURCES ${folder}/src/g${part}-all.cc LINK Threads::Threads)
  assay_bundled(GTest GTest::g${part}_main SOURCES ${folder}/src/g${part}_main.cc
                LINK GTest::g${part})
endforeach()
target_link_libraries(bundled_GTest_gmock PUBLIC GTest::gtest)
