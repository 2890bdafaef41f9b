# The objects of each GPU module, linked to a runtime that only counts launches.
foreach(backend cuda hip)
  if(NOT TARGET radiance_${backend})
    continue()
  endif()
  add_executable(entry_points_${backend} count_launches.cpp
                 $<FILTER:$<TARGET_OBJECTS:radiance_${backend}>,EXCLUDE,/module[.]cpp[.]o$>)
  target_link_libraries(entry_points_${backend} PRIVATE radiance::check fmt::fmt)
  target_include_directories(entry_points_${backend} PRIVATE ${PROJECT_SOURCE_DIR}/device/include)
  radiance_compile_options(entry_points_${backend})
  add_dependencies(entry_points_${backend} radiance_${backend})
  add_test(NAME EntryPoints.AreAllLaunched/${backend} COMMAND entry_points_${backend})
endforeach()
