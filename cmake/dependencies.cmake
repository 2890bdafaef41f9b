# Finds every library, and names all that are missing in one message.

set(missing "")
macro(radiance_need debian_package name)
  find_package(${name} QUIET ${ARGN})
  if(NOT ${name}_FOUND)
    list(APPEND missing ${debian_package})
  endif()
endmacro()

radiance_need(libfmt-dev fmt)
radiance_need(libeigen3-dev Eigen3 NO_MODULE)
radiance_need(libhdf5-dev HDF5 COMPONENTS C)
radiance_need(zlib1g-dev ZLIB)
radiance_need(nlohmann-json3-dev nlohmann_json)
radiance_need(libcli11-dev CLI11)
radiance_need(libomp-dev OpenMP COMPONENTS CXX)

# Fibers need only the library's few lines of assembly, which suit the headers of any recent release.
find_package(Boost QUIET)
find_library(RADIANCE_BOOST_CONTEXT NAMES libboost_context.a boost_context)
if(NOT Boost_FOUND OR NOT RADIANCE_BOOST_CONTEXT)
  list(APPEND missing libboost-context-dev)
endif()

if(RADIANCE_PYTHON)
  radiance_need(python3-dev Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
if(RADIANCE_TESTS)
  radiance_need("libgtest-dev;libgmock-dev" GTest)
  radiance_need(librapidcheck-dev rapidcheck CONFIG)
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "radiance-oracle needs libraries that are not installed. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get update && sudo apt-get install ${missing}\n")
endif()
