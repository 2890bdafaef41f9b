radiance_library(core *.cpp)
