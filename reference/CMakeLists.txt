file(GLOB numerics_sources CONFIGURE_DEPENDS numerics/*.cpp numerics/blocks/*.cpp)
# The envelope takes millions of short sums, in any order. No proven bound is computed in these two files.
set_source_files_properties(numerics/envelope.cpp numerics/noise.cpp PROPERTIES
                            COMPILE_OPTIONS "-fassociative-math;-fno-signed-zeros")

function(radiance_numerics target)
  add_library(${target} SHARED ${numerics_sources})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME radiance_numerics VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE include)
  target_link_libraries(${target} PRIVATE radiance::core Eigen3::Eigen)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O3> -fopenmp-simd -fno-math-errno -fno-trapping-math
                         -ffp-contract=fast $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> ${ARGN})
  radiance_compile_options(${target})
endfunction()

radiance_numerics(radiance_numerics)

# The same source again for AVX2 and AVX-512. glibc's loader takes the best that the processor has from the
# glibc-hwcaps folders beside the baseline library.
foreach(level IN LISTS RADIANCE_VECTOR_LEVELS)
  radiance_numerics(radiance_numerics_${level} -march=${level} -mprefer-vector-width=512)
  set_target_properties(radiance_numerics_${level} PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/glibc-hwcaps/${level})
  add_dependencies(radiance_numerics radiance_numerics_${level})
endforeach()

radiance_library(reference *.cpp graph/*.cpp structures/*.cpp ops/*.cpp ops/*/*.cpp)
target_link_libraries(radiance_reference PUBLIC radiance::core radiance_numerics PRIVATE OpenMP::OpenMP_CXX)
