find_package(nlohmann_json REQUIRED)

radiance_library(check *.cpp report/*.cpp)
target_link_libraries(radiance_check PUBLIC radiance::core radiance::fixtures radiance::reference
                      PRIVATE OpenMP::OpenMP_CXX $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
