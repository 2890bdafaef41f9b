radiance_library(golden *.cpp formats/*.cpp)
target_link_libraries(radiance_golden PUBLIC radiance::core
                      PRIVATE hdf5::hdf5 OpenMP::OpenMP_CXX ZLIB::ZLIB $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
