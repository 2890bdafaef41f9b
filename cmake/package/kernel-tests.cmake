# radiance_add_kernel_tests(NAME PLUGIN target BACKEND host|cuda|hip
#                           [CASES n] [SHARDS n] [FIXTURES folder] [SCENARIO] [LABELS label...] [ARGS argument...])
#
# Adds NAME.run (or NAME.run.K for each shard), NAME.fixture.FILE for each capture in the folder, and NAME.scenario.
# A capture that none of the plug-in's kernels takes fails its test.

function(_radiance_add_test name kind)
  add_test(NAME ${name}
           COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run-test.sh $<TARGET_FILE:radiance::diff>
                   $<TARGET_FILE:${arg_PLUGIN}> ${backend} ${ARGN} ${arg_ARGS})
  set(labels radiance ${kind} ${arg_BACKEND} ${arg_LABELS})
  if(NOT arg_BACKEND STREQUAL "host")
    list(APPEND labels gpu)
    set_tests_properties(${name} PROPERTIES RESOURCE_GROUPS gpus:1)
  endif()
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" SKIP_RETURN_CODE 77)
endfunction()

function(radiance_add_kernel_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SCENARIO" "PLUGIN;BACKEND;CASES;SHARDS;FIXTURES" "LABELS;ARGS")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "${name}: unknown or empty arguments: ${arg_UNPARSED_ARGUMENTS} ${arg_KEYWORDS_MISSING_VALUES}")
  endif()
  if(NOT TARGET "${arg_PLUGIN}")
    message(FATAL_ERROR "${name}: PLUGIN must name a library target, not '${arg_PLUGIN}'")
  endif()
  if(NOT "${arg_BACKEND}" MATCHES "^(host|cuda|hip)$")
    message(FATAL_ERROR "${name}: BACKEND must be host, cuda or hip, not '${arg_BACKEND}'")
  endif()
  string(REPLACE host emulator backend ${arg_BACKEND})

  set(run run)
  if(DEFINED arg_CASES)
    list(APPEND run --cases ${arg_CASES})
  endif()
  if(NOT DEFINED arg_SHARDS)
    _radiance_add_test(${name}.run generated ${run})
  elseif(arg_SHARDS MATCHES "^[1-9][0-9]*$")
    foreach(shard RANGE 1 ${arg_SHARDS})
      _radiance_add_test(${name}.run.${shard} generated ${run} --shard ${shard}/${arg_SHARDS})
    endforeach()
  else()
    message(FATAL_ERROR "${name}: SHARDS must be a whole number from 1, not '${arg_SHARDS}'")
  endif()

  if(DEFINED arg_FIXTURES)
    cmake_path(ABSOLUTE_PATH arg_FIXTURES NORMALIZE OUTPUT_VARIABLE folder)
    file(GLOB_RECURSE fixtures FOLLOW_SYMLINKS CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/*.h5 ${folder}/*.hdf5
         ${folder}/*.hdf ${folder}/*.safetensors)
    if(NOT fixtures)
      message(FATAL_ERROR "${name}: there is no .h5, .hdf5, .hdf or .safetensors fixture in ${folder}")
    endif()
    foreach(fixture IN LISTS fixtures)
      _radiance_add_test(${name}.fixture.${fixture} fixture replay --every-file ${folder}/${fixture})
    endforeach()
  endif()

  if(arg_SCENARIO)
    _radiance_add_test(${name}.scenario scenario scenario)
  endif()
endfunction()
