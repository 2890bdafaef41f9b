find_package(HDF5 REQUIRED COMPONENTS C)

radiance_library(golden *.cpp)
target_link_libraries(radiance_golden PUBLIC radiance::core PRIVATE hdf5::hdf5)
