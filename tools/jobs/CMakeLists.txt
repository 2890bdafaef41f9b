# What radiance-diff and the Python package both do with kernels.

radiance_library(jobs *.cpp)
target_link_libraries(radiance_jobs PUBLIC radiance::check radiance::golden
                      PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_source_files_properties(model_config.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(radiance-diff PRIVATE radiance::jobs)
