radiance_library(core *.cpp)
target_link_libraries(radiance_core PRIVATE OpenMP::OpenMP_CXX)
