cmake_minimum_required(VERSION 3.21)
project(foveal LANGUAGES CXX)

option(FOVEAL_KERNEL_TESTS "Build the kernels' own tests in place of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(FOVEAL_KERNEL_TESTS)
  set(product test_kernels)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(test_kernels ${test_sources} csrc/dispatch.cpp)
  target_include_directories(test_kernels PRIVATE csrc)
  # The tests' own code takes longer to optimise than to run.
  target_compile_options(test_kernels PRIVATE $<$<CONFIG:Release>:-Og> -Wall -Wextra -Wno-missing-field-initializers)
else()
  set(product _native)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/dispatch.cpp csrc/matrix.cpp csrc/program.cpp)
  install(TARGETS _native LIBRARY DESTINATION foveal/ops)

  # On macOS PyTorch brings its own OpenMP runtime, which refuses to run beside a second one.
  if(NOT APPLE)
    find_package(OpenMP)
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

find_package(Threads REQUIRED)
target_link_libraries(${product} PRIVATE Threads::Threads)

# The kernels are one source, compiled once for each instruction set against that set's simd.h.
# Add the sets oldest first: the linker keeps the first copy of an inline function that they share.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/attention.cpp csrc/kernels/linear.cpp csrc/kernels/peak.cpp
                             csrc/kernels/pack.cpp csrc/kernels/paged_attention.cpp csrc/kernels/table.cpp)
  target_include_directories(${name} PRIVATE csrc csrc/${name})
  target_compile_definitions(${name} PRIVATE FOVEAL_ISA=${name})
  # Left to fuse multiplies and adds, the compiler could round a row differently in tiles of two heights.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  # Except on x86, GCC would start a whole chunk's loads before its multiplies, and spill the sums.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(${product} PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(${product} PRIVATE FOVEAL_HAS_${upper})
endfunction()

# Elsewhere the module has no kernels, and the torch back end stands in.
if(CMAKE_SIZEOF_VOID_P EQUAL 8 AND CMAKE_CXX_BYTE_ORDER STREQUAL "LITTLE_ENDIAN")
  # Without assembly to pin them, GCC regroups and postpones the tile's sums until they spill.
  add_instruction_set(portable $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc>
                      $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    add_instruction_set(avx2 -mavx2 -mfma)
    add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
                        # GCC 12 warns about its own AVX-512 headers.
                        $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon)
  endif()
endif()
