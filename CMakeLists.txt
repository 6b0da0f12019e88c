cmake_minimum_required(VERSION 3.21)
project(foveal LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/dispatch.cpp csrc/matrix.cpp csrc/program.cpp)
install(TARGETS _native LIBRARY DESTINATION foveal/ops)

# The kernels are one source, compiled once for each instruction set against that set's simd.h.
# Add the sets oldest first: the linker keeps the first copy of an inline function that they share.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/attention.cpp csrc/kernels/linear.cpp
                             csrc/kernels/pack.cpp csrc/kernels/paged_attention.cpp csrc/kernels/table.cpp)
  target_include_directories(${name} PRIVATE csrc csrc/${name})
  target_compile_definitions(${name} PRIVATE FOVEAL_ISA=${name})
  # Left to fuse multiplies and adds, the compiler could round a row differently in tiles of two heights.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Elsewhere the module has no kernels, and the torch back end stands in.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  find_package(OpenMP REQUIRED)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  target_compile_definitions(_native PRIVATE FOVEAL_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
                      # GCC 12 warns about its own AVX-512 headers.
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
endif()
