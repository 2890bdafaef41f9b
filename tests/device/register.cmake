# Read by ctest. Every built-in kernel is tested on the emulator at both wave sizes, and on a GPU under the label gpu.
# A test fails if a case fails or is declined.

cmake_policy(VERSION 3.22)

execute_process(COMMAND ${program} kernels OUTPUT_VARIABLE listing RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  add_test(Kernels.AreListed ${program} kernels)
  return()
endif()
string(REGEX MATCHALL "[^ \n]+ +op " kernels "${listing}")
list(TRANSFORM kernels REPLACE " .*" "")
if(NOT kernels)
  message(FATAL_ERROR "no kernels in: ${listing}")
endif()

function(add_emulator_test name)
  add_test(Emulator.${name} ${program} ${ARGN} --backend emulator)
  set_tests_properties(Emulator.${name} PROPERTIES FAIL_REGULAR_EXPRESSION declined)
endfunction()

# Without --backend the program takes a GPU if there is one.
function(add_gpu_test name)
  if(NOT listing MATCHES "CPU emulator")
    add_test(Gpu.${name} ${program} ${ARGN})
    set(outcome FAIL_REGULAR_EXPRESSION "declined|CPU emulator")
  else()
    add_test(Gpu.${name} ${cmake} -E echo "there is no GPU")
    set(outcome SKIP_REGULAR_EXPRESSION "no GPU")
    if("$ENV{RADIANCE_REQUIRE_GPU}")
      set(outcome FAIL_REGULAR_EXPRESSION "no GPU")
    endif()
  endif()
  set_tests_properties(Gpu.${name} PROPERTIES LABELS gpu ${outcome})
endfunction()

function(add_tests name)
  add_emulator_test(${name} ${ARGN})
  add_gpu_test(${name} ${ARGN})
endfunction()

foreach(kernel IN LISTS kernels)
  foreach(wave 32 64)
    add_emulator_test(${kernel}.Wave${wave} run --kernel ${kernel} --set wave=${wave} --seed ${wave} --cases 30)
  endforeach()
  add_gpu_test(${kernel}.Generated run --kernel ${kernel})
  add_gpu_test(${kernel}.Qwen27B run --kernel ${kernel} --model qwen3.5-27b --tp 2 --tokens 3296 --cases 1)
endforeach()

# Few generated cases have all that a vector path needs, so these pin it and leave the batch and the values free.
set(served_conv --set taps=4 --set weight_dtype=dtype --set conv_state_dtype=dtype --set weight.layout=dense
                --set x.layout=pitch:8320 --set dtype=bf16)
set(served_heads --set key_size=128 --set value_size=128 --set dtype=bf16 --cases 20)
add_tests(VectorPath.Conv run --op causal_conv1d_* ${served_conv} --set dtype=f16 --set channels=264 --cases 20)
add_tests(VectorPath.ConvPrep run --op gdn_conv_prep ${served_conv} ${served_heads} --set ratio=2)
add_tests(VectorPath.Decode run --op gdn_decode ${served_heads})
add_tests(VectorPath.FusedUpdate run --op gdn_fused_update ${served_conv} ${served_heads})

foreach(block 512 1024 2048)
  foreach(pitch 8192 8320)
    add_tests(ConvBlock${block}.SameBitsAtPitch${pitch} same-bits causal_conv1d_prefill causal_conv1d_prefill.block${block}
              --set channels=5120 --set x.layout=pitch:${pitch} --set lengths=2,0,21f,3p,9 --set taps=4 --cases 4)
  endforeach()
endforeach()
