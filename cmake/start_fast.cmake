# Debian's shared HDF5 brings in curl and some thirty other libraries, which take longer to load than a serving-size
# GEMM takes to judge. Where a static HDF5 lies beside the shared one, radiance-diff takes its symbols from there, and
# the linker drops the rest. So too with its filters.

function(radiance_prefer_static_hdf5 program)
  list(GET HDF5_C_LIBRARIES 0 shared)
  string(REGEX REPLACE "\\.so$" ".a" static "${shared}")
  if(static STREQUAL shared OR NOT EXISTS "${static}" OR NOT EXISTS /etc/debian_version)
    return()
  endif()
  target_link_options(${program} PRIVATE LINKER:--as-needed)
  target_link_libraries(${program} PRIVATE radiance::golden ${static} ${CMAKE_DL_LIBS})
  foreach(filter sz aec z)
    find_library(RADIANCE_FILTER_${filter} NAMES lib${filter}.a ${filter} REQUIRED)
    mark_as_advanced(RADIANCE_FILTER_${filter})
    target_link_libraries(${program} PRIVATE ${RADIANCE_FILTER_${filter}})
  endforeach()
endfunction()
