# What radiance-diff and the Python package both do with kernels.
radiance_library(jobs *.cpp)
target_link_libraries(radiance_jobs PUBLIC radiance::check radiance::golden)
target_link_libraries(radiance-diff PRIVATE radiance::jobs)
