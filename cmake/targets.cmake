# How every target of the project is set up.

include(GNUInstallDirs)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# Only the numerics and the kernels gain from -O3; they ask for it themselves.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

function(radiance_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set(warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas -Wno-psabi
               $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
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
endfunction()
