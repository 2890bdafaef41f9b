# How every target of the project is set up.

include(GNUInstallDirs)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# A case line must give the same values everywhere, so only the numerics let the compiler fuse products and sums.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
endif()
# Only the numerics and the kernels gain from -O3; they ask for it themselves.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Most of the compiler's time goes to templates that every file instantiates anew. A compiler cache works file by file.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(unites ON)
endif()
option(RADIANCE_UNITY "Compile each folder as one unit, and the tests with precompiled headers" ${unites})

# Makes one unit of the target's sources under each subfolder, so their private names must differ.
function(radiance_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RADIANCE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH path ${CMAKE_CURRENT_SOURCE_DIR} ${source})
    string(REGEX MATCH "^[^/]+/" folder ${path})
    string(MAKE_C_IDENTIFIER "${folder}all" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(radiance_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set(warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas -Wno-psabi
               $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(RADIANCE_UNITY)
    # g++ takes an included source for a header.
    list(APPEND warnings $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  if(RADIANCE_WERROR)
    list(APPEND warnings -Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# radiance_library(NAME GLOB...) makes radiance::NAME from the current folder. Each folder has its own include root,
# so an include that goes against the dependencies does not compile.
function(radiance_library name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(radiance_${name} STATIC ${sources})
  add_library(radiance::${name} ALIAS radiance_${name})
  set_target_properties(radiance_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(radiance_${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  target_link_libraries(radiance_${name} PRIVATE fmt::fmt)
  radiance_compile_options(radiance_${name})
  radiance_unite(radiance_${name})
endfunction()
