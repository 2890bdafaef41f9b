radiance_library(check */*.cpp)
target_link_libraries(radiance_check PUBLIC radiance::core radiance::fixtures radiance::reference
                      PRIVATE OpenMP::OpenMP_CXX $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
                              $<BUILD_INTERFACE:Boost::headers>)
