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
  add_executable(test_kernels ${test_sources} csrc/dispatch.cpp csrc/self_check.cpp)
  target_include_directories(test_kernels PRIVATE csrc)
  # The tests' own code takes longer to optimise than to run.
  target_compile_options(test_kernels PRIVATE $<$<CONFIG:Release>:-Og> -Wall -Wextra -Wno-missing-field-initializers)
else()
  set(product _native)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/dispatch.cpp csrc/ggml_blocks.cpp csrc/matrix.cpp
                      csrc/program.cpp csrc/self_check.cpp csrc/sequences.cpp)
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

# The kernels are one source, compiled once for each instruction set against that set's simd.h and quads.h.
# Add the sets oldest first: the linker keeps the first copy of an inline function that they share.
function(add_kernels name base sources headers)
  list(TRANSFORM sources PREPEND csrc/kernels/)
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PRIVATE ${headers} csrc/${base} csrc/portable csrc)
  target_compile_definitions(${name} PRIVATE FOVEAL_ISA=${base} FOVEAL_TILE=${name})
  # Left to fuse multiplies and adds, the compiler could round a row differently in tiles of two heights.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  # Except on x86, GCC would start a whole chunk's loads before its multiplies, and spill the sums.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(${product} PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(${product} PRIVATE FOVEAL_HAS_${upper})
endfunction()

set(all_kernels attention.cpp bytes.cpp experts.cpp gated_delta.cpp head.cpp linear.cpp pack.cpp
                pack_codes.cpp pack_planes.cpp paged_attention.cpp panel.cpp peak.cpp rowwise.cpp table.cpp)

function(add_instruction_set name)
  add_kernels(${name} ${name} "${all_kernels}" "" ${ARGN})
endfunction()

# The kernels on the vectors of `base`, with Winograd's int16 tile for `crossed` of each four pairs.
function(add_winograd_set name base crossed)
  add_kernels(${name} ${name} "${all_kernels}" csrc/${base} -DFOVEAL_WINOGRAD=${crossed} ${ARGN})
endfunction()

# An x86 extension that brings only an 8-bit tile. Old assemblers lack its `instruction`. The tests also get
# the tile on a model of its instructions.
include(CheckSourceCompiles)
function(add_x86_extension name base instruction)
  check_source_compiles(CXX "int main() { asm(\"${instruction}\"); }" assembles_${name})
  if(assembles_${name})
    add_kernels(${name} ${base} bytes.cpp csrc/${name} ${ARGN})
  endif()
  if(FOVEAL_KERNEL_TESTS)
    add_kernels(${name}_model ${base} bytes.cpp "tests/native/${name};csrc/${name}" ${ARGN})
  endif()
endfunction()

# Elsewhere the module has no kernels, and the torch back end stands in.
if(CMAKE_SIZEOF_VOID_P EQUAL 8 AND CMAKE_CXX_BYTE_ORDER STREQUAL "LITTLE_ENDIAN")
  # Without assembly to pin them, GCC regroups and postpones the tile's sums until they spill.
  set(portable $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc -fno-tree-ter>)
  add_instruction_set(portable ${portable})
  if(FOVEAL_KERNEL_TESTS)  # so that any machine can compare Winograd's tile with the plain one
    add_winograd_set(winograd_model portable 3 ${portable})
  endif()
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2 -mavx2 -mfma)
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
               # GCC 12 warns about its own AVX-512 headers.
               $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
    add_instruction_set(avx2 ${avx2})
    add_winograd_set(winograd_avx2 avx2 4 ${avx2})
    add_x86_extension(avxvnni avx2 "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" ${avx2})
    add_instruction_set(avx512 ${avx512})
    add_winograd_set(winograd avx512 3 ${avx512})
    add_x86_extension(amx avx512 tilerelease -DFOVEAL_AMX ${avx512})
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon)
    add_kernels(neondot neon bytes.cpp csrc/neondot -march=armv8.2-a+dotprod)
  endif()
endif()
